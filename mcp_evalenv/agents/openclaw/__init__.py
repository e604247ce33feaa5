"""`openclaw`: OpenClaw as an agent."""
