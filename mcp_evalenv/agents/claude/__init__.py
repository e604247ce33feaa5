"""`claude`: Claude Code as an agent."""
