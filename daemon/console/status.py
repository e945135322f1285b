"""The fields of /v1/status that the commands read, and their rendering by `gpuloom status`.

Field names are the reply's JSON keys. A field with a default may be absent from the reply.
"""

import msgspec


class Worker(msgspec.Struct):
    pid: int | None
    device: int | None
    planned_bytes: int
    stage: str | None = None
    uuid: str | None = None
    memory_bytes: int | None = None


class Replica(msgspec.Struct):
    running: int
    waiting: int
    cache_tokens: int
    used_cache_tokens: int
    restarts: int
    route: str | None
    link_findings: list[str]


class Totals(msgspec.Struct):
    prompt_tokens: int
    generated_tokens: int
    first_tokens: int
    first_token_s: float
    token_gaps: int
    token_gap_s: float


class Verdict(msgspec.Struct):
    cause: str
    evidence: str
    advice: str


class Placement(msgspec.Struct):
    strategy: str


class Model(msgspec.Struct):
    id: str
    state: str
    error: str | None
    workers: list[Worker]
    replicas: list[Replica] = []
    plan: Placement | None = None
    held_requests: int = 0
    loaded_share: float | None = None
    totals: Totals | None = None
    bottleneck: Verdict | None = None


class DeviceStatus(msgspec.Struct):
    index: int
    name: str
    total_bytes: int
    planned_bytes: int
    used_bytes: int | None
    utilization: float | None


class ConfigState(msgspec.Struct):
    error: str | None
    restart_needed: list[str] = []


class Status(msgspec.Struct):
    config: ConfigState
    models: list[Model]
    embedding: Model | None = None
    devices: list[DeviceStatus] = []

    @property
    def all_models(self) -> list[Model]:
        return [*self.models, self.embedding] if self.embedding else self.models
