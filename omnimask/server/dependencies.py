"""FastAPI dependencies that give routes the objects in `app.state`."""

from typing import Annotated, Any

from fastapi import Depends
from fastapi.requests import HTTPConnection

from omnimask.server.media_store import MediaStore
from omnimask.server.state import ServerState
from omnimask.tasks.capabilities import Capability
from omnimask.tasks.context import TaskContext


# The getters are coroutines because FastAPI runs a synchronous dependency in a thread pool.
async def _get_task_context(connection: HTTPConnection) -> TaskContext:
    return connection.app.state.context


async def _get_server_state(connection: HTTPConnection) -> ServerState:
    return connection.app.state.server_state


async def _get_media_store(connection: HTTPConnection) -> MediaStore:
    return connection.app.state.media_store


ContextDependency = Annotated[TaskContext, Depends(_get_task_context)]
ServerStateDependency = Annotated[ServerState, Depends(_get_server_state)]
MediaStoreDependency = Annotated[MediaStore, Depends(_get_media_store)]


def require_capability(capability: Capability) -> Any:
    """Return a dependency that rejects a request or websocket handshake with 400 if the model lacks `capability`."""

    async def validate_capability(context: ContextDependency) -> None:
        context.require_capability(capability)

    return Depends(validate_capability)
