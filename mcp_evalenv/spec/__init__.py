"""From an author's files to typed models that remember their lines. Start at `loader.load_spec`."""
