"""The whole config, in today's layout. Each description is also the key's entry in the manual."""

import ipaddress
import re
from collections.abc import Mapping
from pathlib import Path

from pydantic import Field, field_validator

from loaders.limits import LimitSettings
from loaders.setting_types import Location, Names, Seconds, Switch, Text, WholeNumber
from loaders.settings import (
    DraftSettings,
    EmbeddingSettings,
    HardwareSettings,
    LoraSettings,
    ModelSettings,
    Settings,
)

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?")


class NetworkSettings(Settings):
    host: Text = Field(
        default="127.0.0.1", description="The address to listen on. `0.0.0.0` lets other machines in."
    )
    port: WholeNumber = Field(default=5000, ge=0, le=65535, description="The port to listen on.")
    disable_auth: Switch = Field(
        default=False, description="Ask for no key: whoever reaches the port is an admin."
    )
    allowed_origins: Names = Field(
        default=(),
        description="With `disable_auth`, the web pages that may call, such as `http://localhost:8000`. "
        "`*` makes every page on the web an admin.",
    )
    api_tokens_file: Location = Field(
        default=Path("api_tokens.yml"),
        description="The file of API and admin keys. It is created if it is missing.",
    )
    sse_ping_interval: Seconds = Field(
        default=15.0, description="Seconds between keep-alive comments in a silent stream. 0 sends none."
    )

    @field_validator("host")
    @classmethod
    def _is_an_address(cls, host: str) -> str:
        try:
            return str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))
        except ValueError:
            if re.fullmatch(r"[\w.-]{1,253}", host) and not re.fullmatch(r"[\d.]+", host):
                return host
            raise ValueError("write an IP address or a host name alone, with no scheme or port") from None

    @field_validator("allowed_origins")
    @classmethod
    def _as_browsers_spell_them(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(origin if origin == "*" else _read_origin(origin) for origin in origins)


def _read_origin(text: str) -> str:
    match = _ORIGIN.fullmatch(text.lower())
    if match is None:
        raise ValueError("write each as a scheme, a host and perhaps a port, such as http://localhost:8000")
    scheme, host, port = match.groups(default="")
    is_usual_port = (scheme, port) in (("http", ":80"), ("https", ":443"))
    return f"{scheme}://{host}{'' if is_usual_port else port}"


class LoggingSettings(Settings):
    log_prompt: Switch = Field(default=False, description="Log each prompt.")
    log_generation_params: Switch = Field(
        default=False, description="Log each request's sampling parameters."
    )
    log_requests: Switch = Field(default=False, description="Log each HTTP request.")


class SamplingSettings(Settings):
    override_preset: Text | None = Field(
        default=None, description="A sampler preset by name, from `sampler_overrides/` beside the config."
    )


class Config(Settings):
    network: NetworkSettings = NetworkSettings()
    logging: LoggingSettings = LoggingSettings()
    hardware: HardwareSettings = HardwareSettings()
    sampling: SamplingSettings = SamplingSettings()
    limits: LimitSettings = LimitSettings()
    embeddings: EmbeddingSettings = EmbeddingSettings()
    model: ModelSettings = ModelSettings()
    # Complete: each entry already holds what it inherits from `model`.
    models: tuple[ModelSettings, ...] = ()

    @property
    def served_models(self) -> tuple[ModelSettings, ...]:
        return (self.model, *self.models) if self.model.model_name else self.models

    @property
    def has_models_list(self) -> bool:
        return bool(self.models)


# Sections of the file that are held inside a model's settings. No two of them and `model` share a key's name.
MODEL_PARTS: Mapping[str, type[Settings]] = {"draft_model": DraftSettings, "lora": LoraSettings}

SECTIONS: Mapping[str, type[Settings]] = {
    "network": NetworkSettings,
    "logging": LoggingSettings,
    "model": ModelSettings,
    **MODEL_PARTS,
    "embeddings": EmbeddingSettings,
    "hardware": HardwareSettings,
    "sampling": SamplingSettings,
    "limits": LimitSettings,
}


def keys_of(section: str) -> tuple[str, ...]:
    return tuple(key for key in SECTIONS[section].model_fields if key not in MODEL_PARTS)
