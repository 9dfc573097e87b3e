"""Field types and base classes shared by the request models."""

from typing import Annotated, ClassVar

from pydantic import BaseModel, Field, model_validator

from omnimask.settings import Profile
from omnimask.tasks.context import GenerationOptions, TaskContext

Text = Annotated[str, Field(min_length=0)]  # any constraint makes pydantic reject unpaired surrogates
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class NullAsDefaultModel(BaseModel):
    """A model that treats a null field as an omitted one."""

    NULLABLE_FIELDS: ClassVar[tuple[str, ...]] = ()  # fields for which null is a distinct value

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None or name in cls.NULLABLE_FIELDS}


class GenerationFields(BaseModel):
    """The fields that every generation request accepts."""

    model: str | None = Field(None, description="Any name is accepted; the response names the model that ran.")
    profile: Profile | None = None
    seed: Seed | None = None
    steps: int | None = Field(None, ge=1, le=1_000_000)
    temperature: float | None = Field(None, ge=0, le=100)

    def build_options(self, context: TaskContext) -> GenerationOptions:
        """Return the request's options, with the server's default profile and a random seed where none is given."""
        return context.build_options(
            profile=self.profile, seed=self.seed, steps=self.steps, temperature=self.temperature
        )
