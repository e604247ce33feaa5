"""`chat:`: a deployed bot, which takes a message and answers at once or later."""

from mcp_evalenv.agents.chat.agent import Chat

__all__ = ["Chat"]
