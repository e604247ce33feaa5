"""The web pages. Each also serves its data as JSON."""
