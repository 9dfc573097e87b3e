"""Routes that describe the loaded model and its capabilities."""

from fastapi import APIRouter

from omnimask.server.dependencies import ContextDependency
from omnimask.server.schemas.responses import ModelCard, ModelList
from omnimask.tasks.context import TaskContext

router = APIRouter()


@router.get("/v1/models", name="models")
async def list_models(context: ContextDependency) -> ModelList:
    """List the one loaded model."""
    return ModelList(object="list", data=[_build_model_card(context)])


@router.get("/v1/models/{name:path}", name="model")
async def get_model(name: str, context: ContextDependency) -> ModelCard:
    """Describe the loaded model. Any `name` is accepted, as in every other request."""
    return _build_model_card(context)


@router.get("/v1/audio/models", name="speech_models")
async def list_speech_models() -> dict[str, list[dict[str, str]]]:
    """List a generic model name for Open WebUI. It sends no API key here, so the real name is not disclosed."""
    return {"models": [{"id": "tts-1"}]}


@router.get("/v1/audio/voices", name="voices")
async def list_voices() -> dict[str, list[dict[str, str]]]:
    """List the model's single voice, for Open WebUI."""
    return {"voices": [{"id": "alloy", "name": "The model's voice"}]}


def _build_model_card(context: TaskContext) -> ModelCard:
    return ModelCard(
        id=context.model_name,
        object="model",
        created=0,
        owned_by="omnimask",
        modalities=sorted(context.settings.modalities | {"text"}),
        capabilities=context.capabilities,
        profile=context.settings.profile,
        words=context.tokenizer.words if context.family == "nano" else None,
    )
