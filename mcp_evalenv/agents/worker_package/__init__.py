"""The worker package: the files with which an agent in another sandbox calls the tools."""
