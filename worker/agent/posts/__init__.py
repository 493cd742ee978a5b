"""A node's place in a launch, for as long as the launch lasts: through every restart, and a boot."""
