"""Admission, batching, pages and prefix reuse: integers, no tensors."""
