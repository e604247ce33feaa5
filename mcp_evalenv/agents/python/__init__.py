"""A Python function as an agent."""
