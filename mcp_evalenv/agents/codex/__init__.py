"""`codex`: Codex as an agent."""
