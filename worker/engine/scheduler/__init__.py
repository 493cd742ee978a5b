"""Admission, batching and pages: integers, no tensors."""
