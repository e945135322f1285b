"""Keeps the HTTP API's keys, options and sampler preset up to date with the config and its side files."""

import logging
import sys
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from daemon.config.load import LoadedConfig
from daemon.config.schema import Config
from endpoints.generation.context import AppContext
from endpoints.http.context import HttpOptions
from endpoints.http.keys import Keys, load_or_create_keys, reread_keys
from loaders.errors import GpuloomError
from loaders.files.model_folder import read_text
from loaders.planner.explain.phrases import format_count
from loaders.tokenization.chat_template import ChatTemplate

log = logging.getLogger(__name__)


class ContextUpdater:
    def __init__(self, context: AppContext, loaded: LoadedConfig, on_loopback: bool) -> None:
        self._context = context
        self._on_loopback = on_loopback
        self._loaded = loaded
        self._templates = loaded.folder / "templates"
        self._presets = loaded.folder / "sampler_overrides"
        self._keys_error: str | None = None
        self._template_errors: dict[str, str] = {}
        self._apply(loaded, None)

    @property
    def side_files(self) -> list[Path]:
        """The keys file, and the folders of templates and presets."""
        return [self._loaded.keys_file, self._templates, self._presets]

    @property
    def file_errors(self) -> dict[str, str]:
        errors = {
            self._loaded.keys_file.name: self._keys_error,
            self._presets.name: self._context.presets.error,
        }
        return {name: error for name, error in errors.items() if error} | self._template_errors

    def apply(self, loaded: LoadedConfig) -> None:
        """If this raises, nothing has changed."""
        self._apply(loaded, self._loaded)

    def reread(self, saved: Collection[Path] | None = None) -> None:
        """Takes up the side files that were saved, or all of them. Models take up a template by a reload."""
        paths = self.side_files if saved is None else [*saved, *(path.parent for path in saved)]
        if self._loaded.keys_file in paths:
            self._reread_keys()
        if self._presets in paths:
            self._context.presets.refresh()
        if self._templates in paths:
            self._check_templates()

    def _apply(self, loaded: LoadedConfig, before: LoadedConfig | None) -> None:
        network = loaded.config.network
        auth = (network.disable_auth, loaded.keys_file)
        if not before or auth != (before.config.network.disable_auth, before.keys_file):
            self._context.keys, self._keys_error = None if network.disable_auth else _open_keys(loaded), None
            if network.disable_auth and not self._on_loopback:
                log.warning("network.disable_auth is on beyond loopback: whoever connects is an admin.")
        self._context.options = http_options(loaded.config)
        if not before or loaded.config.sampling != before.config.sampling:
            self._context.presets.configure(loaded.config.sampling.override_preset)
        self._loaded = loaded
        self._check_templates()

    def _reread_keys(self) -> None:
        if not (before := self._context.keys):
            return
        keys, self._keys_error = reread_keys(self._loaded.keys_file, before)
        self._context.keys = keys
        if self._keys_error:
            log.error("%s", self._keys_error)
        elif keys != before:
            log.info("The keys were read again: %s.", _describe_key_changes(before, keys))

    def _check_templates(self) -> None:
        """Checks those that the config names, since an on-demand model reads its own only when it loads."""
        config = self._loaded.config
        names = {(own.prompt_template or "").removesuffix(".jinja") for own in (config.model, *config.models)}
        known, self._template_errors = self._template_errors, {}
        for path in sorted(own for own in self._templates.glob("*.jinja") if own.stem in names):
            try:
                ChatTemplate(path.stem, read_text(path), from_model=False)
            except GpuloomError as error:
                self._template_errors[name := f"{self._templates.name}/{path.name}"] = str(error)
                if known.get(name) != str(error):
                    log.warning("%s", error)


def _describe_key_changes(before: Keys, after: Keys) -> str:
    """Counts keys by their owner's name, and never shows one."""

    def only_in(keys: Keys, other: Keys) -> Counter[str | None]:
        others = {(key, other.names.get(key)) for key in other.api_keys}
        return Counter(name for key in keys.api_keys if (key, name := keys.names.get(key)) not in others)

    changes = [
        f"{verb} {format_count(count, 'key')} {f'of {name}' if name else 'without a name'}"
        for verb, counts in (("added", only_in(after, before)), ("revoked", only_in(before, after)))
        for name, count in counts.items()
    ]
    changes += [
        f"changed the limits of {name}"
        for name, own in after.limits.items()
        if before.limits.get(name, own) != own
    ]
    if before.admin_key != after.admin_key:
        changes.append("replaced the admin key")
    return ", ".join(changes) or "the same keys work"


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
        fetches_image_urls=config.network.fetch_image_urls,
        allowed_image_networks=config.network.allowed_image_networks,
        limits=config.limits,
    )
