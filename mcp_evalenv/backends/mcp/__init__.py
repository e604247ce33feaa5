"""The backend for an unchanged MCP server, with a copy of its database and a process for each attempt."""
