"""Native bfloat16 kernels, compiled on the node."""
