"""All settings. Each is a keyword of `Omni.from_pretrained`, and the environment variable `OMNIMASK_<NAME>`."""

import socket
from ipaddress import ip_address
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from omnimask.errors import StartupError

Profile = Literal["standard", "reference", "fast"]
Modality = Literal["text", "speech", "image"]
StringSet = Annotated[frozenset[str], NoDecode]  # in the environment, separated by commas or spaces


class Limits(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OMNIMASK_", protected_namespaces=())

    max_upload_megabytes: PositiveFloat = 100
    max_transcription_seconds: PositiveFloat = 7_200
    max_prompt_audio_seconds: PositiveFloat = 120
    max_megapixels: PositiveFloat = 64
    max_speech_characters: PositiveInt = 20_000
    max_tokens: PositiveInt = 8_192  # prompt and canvas combined
    max_requests: PositiveInt = 256  # requests that are running or queued
    max_message_mebibytes: PositiveFloat = 16  # per websocket message
    max_idle_seconds: PositiveFloat = 300  # the timeout for a client that neither sends nor reads

    @property
    def max_json_values(self) -> int:
        """The maximum value count of a JSON message. Parsing blocks the event loop in proportion to this count."""
        return max(30_000, 4 * self.max_tokens)


class Settings(Limits):
    model: str = "lijiang/Omni-Diffusion"
    # Hub ids or directories. Each defaults to the component in the checkpoint, or else to the released model's.
    image_codec: str | None = None
    speech_decoder: str | None = None
    speech_frontend: str | None = None  # contains am.mvn
    speech_encoder: str | None = None  # Whisper, for a model that uses it as its speech encoder
    backbone: str | None = None  # for a checkpoint that contains only adapters
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65_535)] = 8_000
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    kernels: Literal["auto", "triton", "torch"] = "auto"
    profile: Profile = "standard"
    modalities: Annotated[frozenset[Modality], NoDecode] = frozenset({"text", "speech", "image"})
    api_key: SecretStr | None = None
    no_auth: bool = False  # allows binding to a non-loopback address without an API key
    allowed_hosts: StringSet = frozenset()  # non-local Host headers that a server without an API key accepts
    cors_origins: StringSet = frozenset()  # origins that may send cross-origin requests
    grace_seconds: NonNegativeFloat = 25  # the time that open requests get to finish after a shutdown signal
    max_step_seconds: PositiveFloat | None = None  # a longer step fails the health check; the default is per device
    log_level: Literal["info", "warning", "error"] = "info"
    media_hosts: StringSet = frozenset()  # each HOST or HOST:PORT from which image URLs may be fetched
    token_budget: PositiveInt = 2_048  # tokens per forward pass
    quantize: bool | None = None  # whether to build 8-bit weights for `fast`; by default, only if `profile` is "fast"
    cuda_graphs: bool = True

    @field_validator("modalities", "media_hosts", "allowed_hosts", "cors_origins", mode="before")
    @classmethod
    def _parse_list(cls, value: object) -> object:
        return value.lower().replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("cors_origins")
    @classmethod
    def _normalize_origins(cls, origins: frozenset[str]) -> frozenset[str]:
        """Convert to the Origin header's form. A URL copied from an address bar has a trailing slash."""
        return frozenset(origin.lower().rstrip("/") for origin in origins)

    @field_validator("api_key")
    @classmethod
    def _normalize_api_key(cls, api_key: SecretStr | None) -> SecretStr | None:
        """Strip whitespace, and treat an empty key as unset.

        A key read from a file ends in a newline, which an HTTP header cannot contain.
        """
        stripped_key = api_key.get_secret_value().strip() if api_key else ""
        return SecretStr(stripped_key) if stripped_key else None


def read_settings(**overrides: object) -> Settings:
    """Build the settings from the `overrides` that are not None, then the environment, then the defaults."""
    values = {name: value for name, value in overrides.items() if value is not None}
    try:
        return Settings(**values)  # type: ignore[arg-type]
    except ValidationError as error:
        first_error = error.errors()[0]
        raise StartupError(f"The setting {first_error['loc'][0]} is not valid: {first_error['msg']}.") from None


def validate_network_exposure(settings: Settings) -> None:
    """Raise StartupError if `settings.host` is not a loopback address and neither `api_key` nor `no_auth` is set."""
    if settings.api_key or settings.no_auth:
        return
    try:
        # AI_PASSIVE resolves the host in the same way as binding the server's socket.
        address_infos = socket.getaddrinfo(settings.host or None, settings.port, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        raise StartupError(f"Cannot resolve host={settings.host!r}.") from None
    if not all(ip_address(address[0]).is_loopback for *_, address in address_infos):
        raise StartupError(
            f"host={settings.host!r} is not a loopback address, and no API key is set. Set OMNIMASK_API_KEY or "
            "--api-key, or allow unauthenticated access with --no-auth (OMNIMASK_NO_AUTH=1)."
        )
