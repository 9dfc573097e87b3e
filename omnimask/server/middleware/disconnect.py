"""Middleware that cancels a request when its client disconnects."""

import asyncio
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send


@dataclass
class CancelOnDisconnectMiddleware:
    """Cancels the handler of a POST request, and with it the request's engine jobs, when the client disconnects."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        disconnect_task: asyncio.Future[Message] | None = None  # started once the whole body has been received
        is_response_complete = False

        async def wait_for_disconnect() -> Message:
            message = await receive()  # after the body, the only possible message is `http.disconnect`
            if not is_response_complete:
                handler_task.cancel()
            return message

        async def receive_wrapper() -> Message:
            nonlocal disconnect_task
            if disconnect_task:
                return await asyncio.shield(disconnect_task)
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                disconnect_task = asyncio.ensure_future(wait_for_disconnect())
            return message

        async def send_wrapper(message: Message) -> None:
            nonlocal is_response_complete
            is_response_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        handler_task = asyncio.ensure_future(self.app(scope, receive_wrapper, send_wrapper))
        try:
            await handler_task
        except asyncio.CancelledError:
            if not (disconnect_task and disconnect_task.done()):  # canceled by the server, not by a disconnect
                raise
        finally:
            if disconnect_task:
                disconnect_task.cancel()
        return None
