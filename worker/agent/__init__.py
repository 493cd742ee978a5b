"""The daemon that samples a node and runs its part of a launch."""
