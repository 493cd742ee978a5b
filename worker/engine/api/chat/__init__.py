"""How each family of models writes a conversation, its reasoning and its tool calls."""
