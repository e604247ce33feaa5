"""Simulated users: the other side of an agent's conversation."""
