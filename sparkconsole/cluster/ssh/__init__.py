"""SSH as the user already has it: their config, keys, agent and known hosts."""
