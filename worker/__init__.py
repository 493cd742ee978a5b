"""What runs on a node: the agent, the engine drivers and the built-in engine."""
