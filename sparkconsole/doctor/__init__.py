"""Checks: small functions from what the nodes said to findings. None contacts a node, or changes one."""
