"""What an embedding worker is told and tells, beyond what every worker reports of itself."""

import msgspec

from backends.workers.messages import News
from loaders.devices.device import Device


class Load(msgspec.Struct, frozen=True, tag=True):
    folder: str
    dtype: str
    max_tokens: int
    batch_tokens: int
    weights_bytes: int
    planned_bytes: int
    device: Device


class Embed(msgspec.Struct, frozen=True, tag=True):
    texts: list[str]


class Embedding(msgspec.Struct, frozen=True, array_like=True):
    vector: bytes  # float32
    tokens: int  # that were read
    truncated: bool = False


class Embedded(msgspec.Struct, frozen=True, tag=True):
    embeddings: list[Embedding]


class Loaded(msgspec.Struct, frozen=True, tag=True):
    dimensions: int


EmbeddingOrder = Load | Embed
EmbeddingNews = News | Loaded | Embedded
