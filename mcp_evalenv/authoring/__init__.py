"""Helps to write an environment: a starter, a draft from a database, and the JSON Schema of the spec."""
