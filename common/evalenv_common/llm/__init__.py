"""Access to language models, in one form for every provider. Start at `models.load_model`."""
