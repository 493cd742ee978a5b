"""Checkpoint readers, and the formats in which weights stay packed."""
