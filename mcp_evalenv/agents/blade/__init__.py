"""`blade`: an agent on a Blade server."""
