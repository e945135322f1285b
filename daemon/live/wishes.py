"""Which models are wanted: the config's, as admin calls and demand have amended them. Pure data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from backends.errors import RefusedChangeError
from daemon.config.load import LoadedConfig
from daemon.config.requested import resolve_request
from loaders.settings import SERVER_WIDE_KEYS, EmbeddingSettings, LoraChoice, ModelSettings


@dataclass(frozen=True)
class AdminLoad:
    fields: Mapping[str, Any]
    settings: ModelSettings
    replaces_others: bool


@dataclass(frozen=True)
class Wishes:
    """All sets and mappings go by a model's id."""

    loaded: LoadedConfig
    admin_loads: Mapping[str, AdminLoad] = field(default_factory=dict)
    templates: Mapping[str, str | None] = field(default_factory=dict)  # switched by an admin
    adapters: Mapping[str, tuple[LoraChoice, ...]] = field(default_factory=dict)  # set by an admin
    unloaded: frozenset[str] = frozenset()  # by an admin
    displaced: frozenset[str] = frozenset()  # by an admin's load of another
    dormant: frozenset[str] = frozenset()  # until their next request
    failures: Mapping[str, str] = field(default_factory=dict)  # until the next reload or load
    admin_embedding: EmbeddingSettings | None = None  # with no name in it, an admin's unload
    embedding_failure: str | None = None

    @classmethod
    def at_start(cls, loaded: LoadedConfig) -> Self:
        return cls(loaded, dormant=_on_demand(loaded.config.served_models))

    @property
    def models(self) -> dict[str, ModelSettings]:
        """Every model that has a name here, whether or not it is to run."""
        known = _by_id(self.loaded) | {name: load.settings for name, load in self.admin_loads.items()}
        # A lone model that was replaced gives up its name, since clients of such a server send any.
        gone = frozenset() if self.loaded.config.has_models_list else self.displaced
        known |= {
            name: with_loras(known[name], loras) for name, loras in self.adapters.items() if name in known
        }
        return {name: settings for name, settings in known.items() if name not in gone}

    @property
    def embedding(self) -> EmbeddingSettings:
        return self.admin_embedding or self.loaded.config.embeddings

    @property
    def embeds(self) -> bool:
        return self.embedding.embedding_model_name is not None and self.embedding_failure is None

    @property
    def running(self) -> dict[str, ModelSettings]:
        resting = self.unloaded | self.displaced | self.dormant | self.failures.keys()
        return {name: settings for name, settings in self.models.items() if name not in resting}

    def settings_of(self, name: str) -> ModelSettings:
        if name not in (models := self.models):
            raise RefusedChangeError(f"{name} was replaced while this call waited for its turn.")
        return models[name]

    def with_file(self, loaded: LoadedConfig) -> Self:
        """Whoever spoke last of a model decides: an edit undoes admin calls only where it touches them."""
        before, after = _by_id(self.loaded), _by_id(loaded)
        edited = {name for name in before | after if _own(before.get(name)) != _own(after.get(name))}
        admin_loads = {
            name: replace(load, settings=resolve_request(loaded, load.fields)[0])
            for name, load in self.admin_loads.items()
            if name not in edited and not (edited and load.replaces_others)
        }
        renewed = edited | (self.admin_loads.keys() - admin_loads.keys())
        on_demand = _on_demand(after.values())
        same_embeddings = loaded.config.embeddings == self.loaded.config.embeddings
        return replace(
            self,
            loaded=loaded,
            admin_loads=admin_loads,
            templates={name: choice for name, choice in self.templates.items() if name not in renewed},
            adapters={name: loras for name, loras in self.adapters.items() if name not in renewed},
            unloaded=self.unloaded - edited,
            displaced=frozenset() if edited else self.displaced,
            dormant=(self.dormant - renewed) | (on_demand - self.running.keys()),
            failures={},
            admin_embedding=self.admin_embedding if same_embeddings else None,
            embedding_failure=None,
        )._checked()

    def with_load(self, fields: Mapping[str, Any], settings: ModelSettings, keep_others: bool) -> Self:
        name = settings.served_id
        wishes = self if keep_others else self._without_others(name)
        admin_loads = dict(wishes.admin_loads)
        # Asking for a model by name alone changes none of its settings. Two folders may share an id.
        known = self.models.get(name)
        as_configured = settings == resolve_request(self.loaded, _name_only(fields))[0]
        as_configured &= known is not None and known.model_name == settings.model_name
        takes_back = name in admin_loads and _has_settings(fields)
        if takes_back or not (name in self.running and as_configured):
            replaced_before = name in admin_loads and admin_loads[name].replaces_others
            admin_loads[name] = AdminLoad(fields, settings, replaced_before)
        if _has_settings(fields) or not as_configured:
            wishes = replace(
                wishes, templates=_without(wishes.templates, name), adapters=_without(wishes.adapters, name)
            )
        if name in admin_loads and not keep_others:
            admin_loads[name] = replace(admin_loads[name], replaces_others=True)
        return replace(wishes.with_awake(name), admin_loads=admin_loads)._checked()

    def with_unload(self, name: str) -> Self:
        wishes = replace(
            self,
            admin_loads=_without(self.admin_loads, name),
            templates=_without(self.templates, name),
            adapters=_without(self.adapters, name),
            failures=_without(self.failures, name),
        )
        if (settings := _by_id(self.loaded).get(name)) is None:
            return replace(wishes, dormant=self.dormant - {name})
        if settings.load == "on_demand":
            return wishes.with_dormant([name])
        return replace(wishes, unloaded=self.unloaded | {name}, dormant=self.dormant - {name})

    def with_template(self, name: str, template: str | None) -> Self:
        self.settings_of(name)
        return replace(self, templates={**self.templates, name: template})

    def with_adapters(self, name: str, loras: Iterable[LoraChoice]) -> Self:
        self.settings_of(name)
        return replace(self, adapters={**self.adapters, name: tuple(loras)})._checked()

    def with_embedding(self, settings: EmbeddingSettings) -> Self:
        return replace(self, admin_embedding=settings, embedding_failure=None)

    def with_dormant(self, names: Iterable[str]) -> Self:
        return replace(self, dormant=self.dormant.union(names))

    def with_awake(self, name: str) -> Self:
        return replace(
            self,
            unloaded=self.unloaded - {name},
            displaced=self.displaced - {name},
            dormant=self.dormant - {name},
            failures=_without(self.failures, name),
        )

    def with_failures(self, failures: Mapping[str, str], of_embedding: str | None = None) -> Self:
        embedding_failure = of_embedding or self.embedding_failure
        return replace(self, failures={**self.failures, **failures}, embedding_failure=embedding_failure)

    def _without_others(self, kept: str) -> Self:
        wishes = self
        for name in self.models.keys() - {kept} - self.unloaded:
            wishes = wishes.with_unload(name)
        return replace(
            wishes, unloaded=self.unloaded, displaced=self.displaced | (wishes.unloaded - self.unloaded)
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
    """Clients send null, "", [] or 0 for an empty box."""
    return any(fields[key] or fields[key] is False for key in fields.keys() - _name_only(fields).keys())


def _without(mapping: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != name}
