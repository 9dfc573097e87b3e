"""Direct access to the engine, with token ids as input and output."""

import asyncio

from fastapi import APIRouter

from omnimask.server.dependencies import ContextDependency
from omnimask.server.schemas.denoise import DenoiseRequest
from omnimask.server.schemas.responses import DenoiseResponse

router = APIRouter()


@router.post("/v1/denoise", name="denoise")
async def denoise_canvas(request: DenoiseRequest, context: ContextDependency) -> DenoiseResponse:
    """Fill every masked position of `canvas`, with no vocabulary restriction and no early stopping."""
    sampling_params = request.build_sampling_params(context.config.guidance_alignment)
    output = await asyncio.wrap_future(context.engine.submit(request.build_canvas(), sampling_params))
    return DenoiseResponse(
        model=context.model_name,
        seed=sampling_params.seed,
        tokens=output.tokens,
        filled_at=output.filled_at,
        passes=output.pass_count,
    )
