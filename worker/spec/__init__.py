"""What the console and the nodes must agree on, without torch."""
