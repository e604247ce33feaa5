"""The web pages, and the JSON twin of each."""
