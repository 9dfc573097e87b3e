"""The request model of /v1/denoise."""

import secrets

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from omnimask.engine.request import Canvas, MaskedPosition
from omnimask.engine.sampling_params import (
    ConfidenceOrder,
    FillSchedule,
    GuidanceAlignment,
    PositionShape,
    SamplingParams,
)
from omnimask.server.schemas.common import Seed
from omnimask.settings import Profile


class DenoiseRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: list[StrictInt]
    canvas: list[StrictInt | None] = Field(description="Token ids, with null for each masked position.")
    negative_prompt: list[StrictInt] | None = None
    steps: int | None = Field(None, description="Defaults to the length of `canvas`.")
    order: ConfidenceOrder = "entropy"
    temperature: float = 0
    top_p: float | None = Field(0.9, description="1 or null keeps every token.")
    top_k: int | None = Field(50, description="0 or null keeps every token.")
    repeat_penalty: float = 1
    position_penalty: float = 1
    position_shape: PositionShape = "ramp"
    block_size: int | None = None
    pace: FillSchedule = "falling"
    factor: float | None = Field(
        None, description="Also fills the position of confidence rank r if it reaches 1 - factor / (r + 1)."
    )
    threshold: float | None = Field(None, description="Also fills every position whose confidence reaches this value.")
    guidance: float = 0
    alignment: GuidanceAlignment | None = Field(None, description="Defaults to the model's alignment.")
    seed: Seed | None = None
    model: str | None = None
    profile: Profile | None = Field(None, description="Ignored, because the request specifies every setting.")

    def build_canvas(self) -> Canvas:
        masked_position = MaskedPosition()
        answer = [masked_position if token_id is None else token_id for token_id in self.canvas]
        return Canvas(self.prompt, answer, negative_prompt=self.negative_prompt or ())

    def build_sampling_params(self, default_alignment: GuidanceAlignment) -> SamplingParams:
        return SamplingParams(
            steps=max(len(self.canvas), 1) if self.steps is None else self.steps,
            order=self.order,
            temperature=self.temperature,
            top_p=1.0 if self.top_p is None else self.top_p,
            top_k=self.top_k or 0,
            repeat_penalty=self.repeat_penalty,
            position_penalty=self.position_penalty,
            position_shape=self.position_shape,
            block_size=self.block_size,
            fill_schedule=self.pace,
            factor=self.factor,
            threshold=self.threshold,
            guidance=self.guidance,
            alignment=self.alignment or default_alignment,
            seed=secrets.randbits(31) if self.seed is None else self.seed,
        )
