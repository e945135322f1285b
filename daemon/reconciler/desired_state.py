"""Which models are wanted: the config's, as admin calls and demand have changed them. It is pure data."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from backends.errors import RefusedChangeError
from daemon.config.load import LoadedConfig
from daemon.config.model_overrides import resolve_load_request
from daemon.config.task_keys import settings_for_task
from loaders.settings.model import (
    EMBEDDING_KEY,
    SERVER_WIDE_KEYS,
    TASK_NOUNS,
    EmbeddingSettings,
    LoraChoice,
    ModelSettings,
    Task,
)

# The fields of DesiredState that go by key.
_SETS = ("unloaded", "replaced", "deferred", "awaited")
_MAPPINGS = ("admin_loads", "templates", "adapters", "failures", "tasks")


@dataclass(frozen=True)
class AdminLoad:
    settings: ModelSettings
    fields: Mapping[str, Any] | None = None  # the call's own; a reload lays them over the new config
    replaces_others: bool = False


@dataclass(frozen=True)
class DesiredState:
    """Every set and mapping goes by a model's key: its id, or EMBEDDING_KEY for that of `embeddings:`."""

    loaded: LoadedConfig
    admin_loads: Mapping[str, AdminLoad] = field(default_factory=dict)
    templates: Mapping[str, str | None] = field(default_factory=dict)  # switched by an admin
    adapters: Mapping[str, tuple[LoraChoice, ...]] = field(default_factory=dict)  # set by an admin
    unloaded: frozenset[str] = frozenset()  # by an admin
    replaced: frozenset[str] = frozenset()  # by an admin's load of another model
    deferred: frozenset[str] = frozenset()  # until their next request
    awaited: frozenset[str] = frozenset()  # until the first config is accepted, which may take a download
    # Until the next reload or load. A model whose folder is missing is deferred too, so a request retries it.
    failures: Mapping[str, str] = field(default_factory=dict)
    tasks: Mapping[str, Task] = field(default_factory=dict)  # as last read from the models' folders

    @classmethod
    def at_start(cls, loaded: LoadedConfig) -> Self:
        return cls(loaded, deferred=_on_demand(loaded.config.served_models))

    @property
    def all_models(self) -> dict[str, ModelSettings]:
        """Every model that has a name here, whether or not it is to run."""
        known = {**_by_id(self.loaded), EMBEDDING_KEY: self.loaded.config.embeddings.as_model()}
        known |= {key: load.settings for key, load in self.admin_loads.items()}
        # A lone model that was replaced gives up its name, since clients of such a server send any name.
        gone = frozenset() if self.loaded.config.has_models_list else self.replaced
        return {
            key: with_loras(settings, self.adapters[key]) if key in self.adapters else settings
            for key, settings in known.items()
            if key not in gone and settings.model_name
        }

    @property
    def models(self) -> dict[str, ModelSettings]:
        """The models whose key is their id."""
        return {key: model for key, model in self.all_models.items() if key != EMBEDDING_KEY}

    @property
    def running(self) -> dict[str, ModelSettings]:
        stopped = self.unloaded | self.replaced | self.deferred | self.awaited | self.failures.keys()
        return {key: settings for key, settings in self.all_models.items() if key not in stopped}

    @property
    def warnings(self) -> tuple[str, ...]:
        """The config's own, one for each key that a model's task has no use for, and each missing folder."""
        config, models = self.loaded.config, self.models
        by_task = (
            settings_for_task(models[key], task, config) for key, task in self.tasks.items() if key in models
        )
        missing = (f"Serving without {error}" for key, error in self.failures.items() if key in self.deferred)
        return (*self.loaded.warnings, *(warning for own in by_task for warning in own.warnings), *missing)

    def task_of(self, key: str) -> Task:
        """Until a model's folder has been read, this is the usual task of its place in the config."""
        return self.tasks.get(key, "embed" if key == EMBEDDING_KEY else "generate")

    def settings_of(self, name: str) -> ModelSettings:
        """Raises RefusedChangeError unless `name` is a language model."""
        if name not in (models := self.models):
            raise RefusedChangeError(f"{name} was replaced while this call waited for its turn.")
        if (task := self.task_of(name)) != "generate":
            raise RefusedChangeError(f"{name} is {TASK_NOUNS[task]}, which has no chat template or adapters.")
        return models[name]

    def has_same_settings(self, other: "DesiredState", key: str) -> bool:
        return _own(self.all_models.get(key)) == _own(other.all_models.get(key))

    def keys_changed_in(self, other: "DesiredState") -> set[str]:
        """The keys of the models about which the two say anything different."""
        ours, theirs = self._by_key(), other._by_key()
        return {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}

    def names_of(self, keys: Collection[str]) -> frozenset[str]:
        """The names that these models and their LoRA adapters answer to."""
        return frozenset(
            name
            for key, settings in _only(self.models, keys).items()
            for name in (key, *settings.aliases, *(choice.name for choice in settings.lora.loras))
        )

    def is_loaded_by_call(self, key: str) -> bool:
        """Whether its settings are an admin's, so that the config is not the place to change them."""
        return key in self.admin_loads and self.admin_loads[key].settings != _by_id(self.loaded).get(key)

    def amended_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Lays a load's fields over those that gave the model that it names its present settings."""
        if (name := fields.get("model_name")) not in self.models:
            known = ", ".join(self.models) or "none"
            raise RefusedChangeError(f"keep_settings needs a model's id as model_name. There are: {known}.")
        earlier = self.admin_loads.get(name)
        merged = dict((earlier and earlier.fields) or {"model_name": name})
        for key in fields.keys() - {"model_name"}:
            old, new = merged.get(key), fields[key]
            merged[key] = old | new if isinstance(old, dict) and isinstance(new, dict) else new
        return merged

    def awaiting_config(self) -> Self:
        return replace(self, awaited=frozenset(self.running))

    def reverted(self, earlier: "DesiredState", keys: Collection[str], with_file: bool) -> Self:
        """Takes all that concerns these models from an earlier state, and leaves the others alone."""
        fields: dict[str, Any] = {"loaded": earlier.loaded if with_file else self.loaded}
        for name in _SETS:
            fields[name] = getattr(self, name).difference(keys) | getattr(earlier, name).intersection(keys)
        for name in _MAPPINGS:
            fields[name] = _without(getattr(self, name), *keys) | _only(getattr(earlier, name), keys)
        return replace(self, **fields)

    def with_file(self, loaded: LoadedConfig) -> Self:
        """The latest word on a model wins: an edit undoes only the admin calls on models that it touches."""
        before, after = _by_id(self.loaded), _by_id(loaded)
        edited = {name for name in before | after if _own(before.get(name)) != _own(after.get(name))}
        undone = edited | {key for key, load in self.admin_loads.items() if edited and load.replaces_others}
        if loaded.config.embeddings != self.loaded.config.embeddings:
            undone.add(EMBEDDING_KEY)
        return replace(
            self,
            loaded=loaded,
            admin_loads={
                key: replace(load, settings=resolve_load_request(loaded, load.fields)[0])
                if load.fields
                else load
                for key, load in _without(self.admin_loads, *undone).items()
            },
            templates=_without(self.templates, *undone),
            adapters=_without(self.adapters, *undone),
            unloaded=self.unloaded - edited,
            replaced=frozenset() if edited else self.replaced,
            deferred=self.deferred.difference(undone, self.failures)
            | (_on_demand(after.values()) - self.running.keys()),
            awaited=frozenset(),
            failures={},
        )._checked()

    def with_load(
        self, fields: Mapping[str, Any], settings: ModelSettings, keep_others: bool, task: Task = "generate"
    ) -> Self:
        """Unless it keeps the others, the model replaces those of its own task."""
        name = settings.served_id
        desired = self if keep_others else self._without_others(name, task)
        admin_loads = dict(desired.admin_loads)
        # Asking for a model by name alone changes none of its settings. Two folders may share an id.
        known = self.models.get(name)
        as_configured = settings == resolve_load_request(self.loaded, _name_only(fields))[0]
        as_configured &= known is not None and known.model_name == settings.model_name
        overrides_earlier_load = name in admin_loads and _has_settings(fields)
        if overrides_earlier_load or not (name in self.running and as_configured):
            replaced_before = name in admin_loads and admin_loads[name].replaces_others
            admin_loads[name] = AdminLoad(settings, fields, replaced_before)
        if _has_settings(fields) or not as_configured:
            desired = replace(
                desired,
                templates=_without(desired.templates, name),
                adapters=_without(desired.adapters, name),
            )
        if name in admin_loads and not keep_others:
            admin_loads[name] = replace(admin_loads[name], replaces_others=True)
        return replace(desired.with_running(name), admin_loads=admin_loads)._checked()

    def with_switches_of(self, earlier: "DesiredState", name: str) -> Self:
        """Gives a model the template and the LoRA adapters that an admin had chosen for it."""
        return replace(
            self,
            templates={**self.templates, **_only(earlier.templates, [name])},
            adapters={**self.adapters, **_only(earlier.adapters, [name])},
        )

    def with_unload(self, name: str) -> Self:
        desired = replace(
            self,
            admin_loads=_without(self.admin_loads, name),
            templates=_without(self.templates, name),
            adapters=_without(self.adapters, name),
            awaited=self.awaited - {name},
            failures=_without(self.failures, name),
        )
        if (settings := _by_id(self.loaded).get(name)) is None:
            return replace(desired, deferred=self.deferred - {name})
        if settings.load == "on_demand":
            return desired.with_deferred([name])
        return replace(desired, unloaded=self.unloaded | {name}, deferred=self.deferred - {name})

    def with_template(self, name: str, template: str | None) -> Self:
        self.settings_of(name)
        return replace(self, templates={**self.templates, name: template})

    def with_adapters(self, name: str, loras: Iterable[LoraChoice]) -> Self:
        self.settings_of(name)
        return replace(self, adapters={**self.adapters, name: tuple(loras)})._checked()

    def with_embedding(self, settings: EmbeddingSettings) -> Self:
        """Settings that name no model unload the embedding model."""
        admin_loads = {**self.admin_loads, EMBEDDING_KEY: AdminLoad(settings.as_model())}
        return replace(self.with_running(EMBEDDING_KEY), admin_loads=admin_loads)

    def with_deferred(self, names: Iterable[str]) -> Self:
        return replace(self, deferred=self.deferred.union(names))

    def with_running(self, key: str) -> Self:
        return replace(
            self,
            unloaded=self.unloaded - {key},
            replaced=self.replaced - {key},
            deferred=self.deferred - {key},
            awaited=self.awaited - {key},
            failures=_without(self.failures, key),
        )

    def with_tasks(self, tasks: Mapping[str, Task]) -> Self:
        return replace(self, tasks={key: tasks.get(key) or self.task_of(key) for key in self.all_models})

    def with_failures(self, failures: Mapping[str, str]) -> Self:
        return replace(
            self, awaited=self.awaited.difference(failures), failures={**self.failures, **failures}
        )

    def _by_key(self) -> dict[str, object]:
        """What is wanted of each model. A task only says what was read, so it does not count."""
        models, loads = self.all_models, self.admin_loads
        return {
            key: (
                _own(models.get(key)),
                (loads[key].fields, loads[key].replaces_others) if key in loads else None,
                [key in getattr(self, name) for name in _SETS],
                [mapping.get(key, "") for mapping in (self.templates, self.adapters, self.failures)],
            )
            for key in {*models, *loads, *self.replaced}
        }

    def _without_others(self, kept: str, task: Task) -> Self:
        desired = self
        for name in self.models.keys() - {kept} - self.unloaded:
            if self.task_of(name) == task:
                desired = desired.with_unload(name)
        return replace(
            desired, unloaded=self.unloaded, replaced=self.replaced | (desired.unloaded - self.unloaded)
        )

    def _checked(self) -> Self:
        check_names(self.models)
        return self


def check_names(models: Mapping[str, ModelSettings]) -> None:
    """Raises RefusedChangeError if a name would mean two things."""
    owners: dict[str, str] = {}
    for model_id, settings in models.items():
        for name in (model_id, *settings.aliases):
            if owners.setdefault(name, model_id) != model_id:
                raise RefusedChangeError(
                    f"{owners[name]!r} and {model_id!r} would both answer to {name!r}. "
                    "Give one of them another id or alias, or unload it."
                )
    for model_id, settings in models.items():
        for choice in settings.lora.loras:
            if choice.name in owners:
                raise RefusedChangeError(
                    f"The model {owners[choice.name]!r} and an adapter of {model_id!r} would both answer "
                    f"to {choice.name!r}. Rename the adapter's folder, or give the model another name."
                )


def with_loras(settings: ModelSettings, loras: tuple[LoraChoice, ...]) -> ModelSettings:
    return settings.model_copy(update={"lora": settings.lora.model_copy(update={"loras": loras})})


def _by_id(loaded: LoadedConfig) -> dict[str, ModelSettings]:
    return {settings.served_id: settings for settings in loaded.config.served_models}


def _own(settings: ModelSettings | None) -> dict[str, Any] | None:
    return None if settings is None else settings.model_dump(exclude=set(SERVER_WIDE_KEYS))


def _on_demand(models: Iterable[ModelSettings]) -> frozenset[str]:
    return frozenset(settings.served_id for settings in models if settings.load == "on_demand")


def _name_only(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: fields[key] for key in ("model_name", "name") if key in fields}


def _has_settings(fields: Mapping[str, Any]) -> bool:
    """Clients send null, "", [] or 0 for a form field that was left empty."""
    return any(fields[key] or fields[key] is False for key in fields.keys() - _name_only(fields).keys())


def _without(mapping: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _only(mapping: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key in keys}
