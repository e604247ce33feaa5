"""Helps to write an environment: starters and drafts, edits to a spec, its JSON Schema, skills and `compile --out`."""
