"""Finds, by reading its source, the files that an agent or a handler depends on."""
