"""Measurements that the doctor makes on request. Each is a program that prints its figures as JSON lines."""
