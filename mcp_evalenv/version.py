__version__ = "0.1.0"
PRODUCER = f"mcp-evalenv {__version__}"
