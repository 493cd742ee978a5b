"""Samples turned into series."""
