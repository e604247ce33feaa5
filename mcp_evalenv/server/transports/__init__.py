"""The ways in which tools are served: stdio, Streamable HTTP, SSE and plain JSON routes."""
