"""Widgets that draw a reading. None of them contacts a node."""
