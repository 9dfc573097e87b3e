"""The `/v1/realtime` websocket."""

import asyncio

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from omnimask.server.dependencies import ContextDependency
from omnimask.server.realtime.config import SessionConfig
from omnimask.server.realtime.session import RealtimeSession
from omnimask.server.websocket_reader import receive_messages

router = APIRouter()


@router.websocket("/v1/realtime")
async def run_realtime_session(websocket: WebSocket, context: ContextDependency, intent: str | None = None) -> None:
    await websocket.accept("realtime" if "realtime" in websocket.scope.get("subprotocols", ()) else None)
    config = SessionConfig(
        type="transcription" if intent == "transcription" else "realtime",
        output_modalities=["audio" if context.speech_worker else "text"],
    )
    try:
        # A disconnect cancels every task in the group, which also cancels their jobs in the engine.
        async with asyncio.TaskGroup() as task_group:
            session = RealtimeSession(context, config, task_group)
            task_group.create_task(session.events.send_forever(websocket))
            async for message in receive_messages(websocket, session.is_busy, session.has_pending_input):
                await session.handle_message(message)
            raise WebSocketDisconnect
    except* WebSocketDisconnect:
        pass
