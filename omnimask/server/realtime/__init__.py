"""OpenAI's Realtime API, with the events of its generally available version."""

from omnimask.server.realtime.route import router

__all__ = ["router"]
