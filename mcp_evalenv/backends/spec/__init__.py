"""The backend of tools that the spec defines: SQL steps and Python handlers, on the engine's database."""
