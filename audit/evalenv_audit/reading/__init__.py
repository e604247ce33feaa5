"""Reads a message as a person would: what it shows, which figures it gives, and what it states, denies or claims."""
