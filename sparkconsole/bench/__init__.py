"""Benchmarks: one load generator, one record of arrivals, and the reports that are made from it."""
