"""MCP and plain HTTP in front of the runtime."""
