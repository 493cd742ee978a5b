"""A terminal console that turns DGX Sparks, a server or a laptop into an LLM service."""
