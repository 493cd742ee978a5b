"""Native kernels, compiled on the node."""
