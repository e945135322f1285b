"""Keeps the HTTP API's keys, options and sampler preset up to date with the config and its side files."""

import logging
import sys

from daemon.config.load import LoadedConfig
from daemon.config.schema import Config
from endpoints.generation.context import AppContext
from endpoints.http.context import HttpOptions
from endpoints.http.keys import Keys, load_or_create_keys, read_keys
from loaders.errors import GpuloomError

log = logging.getLogger(__name__)


class ContextUpdater:
    def __init__(self, context: AppContext, loaded: LoadedConfig, on_loopback: bool) -> None:
        self._context = context
        self._on_loopback = on_loopback
        self._loaded: LoadedConfig | None = None
        self.presets = context.presets
        self.apply(loaded)

    def apply(self, loaded: LoadedConfig) -> None:
        """If this raises, nothing has changed."""
        before = self._loaded
        network = loaded.config.network
        auth = (network.disable_auth, loaded.keys_file)
        if not before or auth != (before.config.network.disable_auth, before.keys_file):
            self._context.keys = None if network.disable_auth else _open_keys(loaded)
            if network.disable_auth and not self._on_loopback:
                log.warning("network.disable_auth is on beyond loopback: whoever connects is an admin.")
        self._context.options = http_options(loaded.config)
        if not before or loaded.config.sampling != before.config.sampling:
            self.presets.configure(loaded.config.sampling.override_preset)
        self._loaded = loaded

    def reread_keys(self) -> None:
        if self._loaded and self._context.keys:
            try:
                keys = read_keys(self._loaded.keys_file)
            except GpuloomError as error:
                log.error("The keys stay as they were: %s", error)
                return
            if keys != self._context.keys:
                self._context.keys = keys
                log.info("The keys were read again.")


def _open_keys(loaded: LoadedConfig) -> Keys:
    keys, created = load_or_create_keys(loaded.keys_file)
    if created:
        print(
            f"New keys are in {loaded.keys_file}. They are shown only this once.\n"
            f"  API key:   {keys.api_keys[0]}\n  Admin key: {keys.admin_key}",
            file=sys.stderr,
        )
    return keys


def http_options(config: Config) -> HttpOptions:
    return HttpOptions(
        log_prompt=config.logging.log_prompt,
        log_generation_params=config.logging.log_generation_params,
        log_requests=config.logging.log_requests,
        log_chat_requests=config.logging.log_chat_completion_requests,
        send_tracebacks=config.network.send_tracebacks,
        serves_kobold="kobold" in config.network.api_servers,
        allows_streams=not config.developer.disable_request_streaming,
        sse_ping_interval_s=config.network.sse_ping_interval,
        host=config.network.host,
        allowed_origins=config.network.allowed_origins,
        limits=config.limits,
    )
