"""The config's schema. Each description is also the key's entry in the manual and in the sample file."""

import ipaddress
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from loaders.settings.hardware import HardwareSettings
from loaders.settings.limits import LimitSettings
from loaders.settings.model import (
    DraftSettings,
    EmbeddingSettings,
    LoraSettings,
    MemorySettings,
    ModelSettings,
)
from loaders.settings.values import Location, Names, Seconds, Settings, Switch, Text, WholeNumber, is_word

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?")


class NetworkSettings(Settings):
    host: Text = Field(
        default="127.0.0.1", description="The address to listen on. `0.0.0.0` accepts other machines."
    )
    port: WholeNumber = Field(default=5000, ge=0, le=65535, description="The port to listen on.")
    disable_auth: Switch = Field(
        default=False, description="Turn off API keys. Anyone who can reach the port is then an admin."
    )
    allowed_origins: Names = Field(
        default=(),
        description="With `disable_auth`, the CORS origins that may call the API, such as "
        "`http://localhost:8000`. `*` makes every web page an admin.",
    )
    api_tokens_file: Location = Field(
        default=Path("api_tokens.yml"),
        description="The file of API and admin keys. It is created if it is missing.",
    )
    sse_ping_interval: Seconds = Field(
        default=15.0, description="Seconds between keep-alive comments in an idle stream. 0 sends none."
    )
    api_servers: tuple[Literal["oai", "kobold"], ...] = Field(
        default=("oai",), description="Add `kobold` for KoboldAI's routes. OpenAI's are always served."
    )
    send_tracebacks: Switch = Field(
        default=False,
        description="Include the traceback of an internal error in the response, as `error.trace`.",
    )
    share_prefix_cache: Switch = Field(
        default=False,
        description="Let API keys reuse each other's cached prefixes. One key can then tell what another "
        "has sent.",
    )
    fetch_image_urls: Switch = Field(
        default=False,
        description="Download images that a request names by an http or https URL. `data:` URLs always work.",
    )
    allowed_image_networks: Names = Field(
        default=(),
        description="Private addresses or ranges, such as `10.1.0.0/16`, that images may be downloaded from.",
    )

    @field_validator("api_servers", mode="before")
    @classmethod
    def _read_servers(cls, value: object) -> object:
        names = value if isinstance(value, list | tuple) else str(value).split(",")
        if not all(is_word(name, "oai", "kobold") for name in names):
            raise ValueError("write oai, kobold or both")
        return tuple(dict.fromkeys(name.strip().lower() for name in names))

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
    def _normalize_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(origin if origin == "*" else _read_origin(origin) for origin in origins)

    @field_validator("allowed_image_networks")
    @classmethod
    def _are_networks(cls, networks: tuple[str, ...]) -> tuple[str, ...]:
        try:
            return tuple(str(ipaddress.ip_network(network)) for network in networks)
        except ValueError:
            raise ValueError("write each as an IP address, or a range such as 10.1.0.0/16") from None


def _read_origin(text: str) -> str:
    match = _ORIGIN.fullmatch(text.lower())
    if match is None:
        raise ValueError("write each as a scheme, a host and perhaps a port, such as http://localhost:8000")
    scheme, host, port = match.groups(default="")
    is_default_port = (scheme, port) in (("http", ":80"), ("https", ":443"))
    return f"{scheme}://{host}{'' if is_default_port else port}"


class LoggingSettings(Settings):
    log_prompt: Switch = Field(default=False, description="Log each prompt.")
    log_generation_params: Switch = Field(
        default=False, description="Log each request's sampling parameters."
    )
    log_requests: Switch = Field(
        default=False, description="Log each HTTP request, with its key's name, model and tokens."
    )
    log_chat_completion_requests: Switch = Field(
        default=False, description="Log the raw body of each chat request, even if it is rejected."
    )


class DeveloperSettings(Settings):
    disable_request_streaming: Switch = Field(
        default=False, description="Never stream completions or chats, even with `stream: true`."
    )
    realtime_process_priority: Switch = Field(
        default=False,
        description="Run the daemon and its workers at nice -10, which needs root or `CAP_SYS_NICE`.",
    )


class SamplingSettings(Settings):
    override_preset: Text | None = Field(
        default=None, description="The name of a sampler preset in `sampler_overrides/` beside the config."
    )


class Config(Settings):
    network: NetworkSettings = NetworkSettings()
    logging: LoggingSettings = LoggingSettings()
    hardware: HardwareSettings = HardwareSettings()
    sampling: SamplingSettings = SamplingSettings()
    limits: LimitSettings = LimitSettings()
    developer: DeveloperSettings = DeveloperSettings()
    embeddings: EmbeddingSettings = EmbeddingSettings()
    model: ModelSettings = ModelSettings()
    # Each entry already holds what it inherits from `model`.
    models: tuple[ModelSettings, ...] = ()

    @property
    def served_models(self) -> tuple[ModelSettings, ...]:
        return (self.model, *self.models) if self.model.model_name else self.models

    @property
    def has_models_list(self) -> bool:
        return bool(self.models)


# These sections of the file are nested in a model's settings. Key names are unique across them and `model`.
MODEL_PARTS: Mapping[str, type[Settings]] = {
    "draft_model": DraftSettings,
    "lora": LoraSettings,
    "memory": MemorySettings,
}

SECTIONS: Mapping[str, type[Settings]] = {
    "network": NetworkSettings,
    "logging": LoggingSettings,
    "model": ModelSettings,
    **MODEL_PARTS,
    "embeddings": EmbeddingSettings,
    "hardware": HardwareSettings,
    "sampling": SamplingSettings,
    "limits": LimitSettings,
    "developer": DeveloperSettings,
}


def keys_of(section: str) -> tuple[str, ...]:
    return tuple(key for key in SECTIONS[section].model_fields if key not in MODEL_PARTS)
