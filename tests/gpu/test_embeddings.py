"""An embedding model on a card: its vectors, and its peak under the worst batches."""

import asyncio

import numpy as np
import pytest
import torch

from backends.protocol.messages import HEARTBEAT_S
from loaders.devices.device import MIB
from loaders.devices.inventory import read_inventory
from loaders.planner.encoder_memory import encoder_bytes
from loaders.settings.hardware import HardwareSettings
from loaders.settings.limits import LimitSettings
from tests.support.embedder import running_embedder
from tests.support.embeddings import make_encoder, read_model, vectors_of

WIDE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "vocab_size": 30_000}


@pytest.mark.parametrize(
    ("family", "max_tokens", "dtype", "shape"),
    [
        ("bert", 512, "float32", {}),
        ("mpnet", 384, "float32", {}),  # writes its attention scores out
        ("qwen3", 4096, "bfloat16", {"num_key_value_heads": 4}),
    ],
)
def test_vectors_are_right_and_the_peak_is_within_the_plan(tmp_path, family, max_tokens, dtype, shape):
    from sentence_transformers import SentenceTransformer

    model = read_model(make_encoder(tmp_path, family, max_tokens, dtype, **WIDE, **shape))
    texts = ["hello there", "", *("x y z " * count for count in range(1, 180, 9))]
    worst = [*["a " * max_tokens] * 40, *("b " * count for count in range(0, max_tokens, 7))]
    torch.cuda.empty_cache()
    card = read_inventory(HardwareSettings())[0]

    async def serve():
        async with running_embedder(model, card) as embedder:
            found, _ = await asyncio.gather(
                *(embedder.embed(each, LimitSettings()) for each in (texts, worst))
            )
            await asyncio.sleep(3 * HEARTBEAT_S)  # for a reading taken after the load
            return vectors_of(found), embedder.replicas[0].group.workers[0].heartbeat.peak_memory_bytes

    found, peak_bytes = asyncio.run(serve())
    oracle = SentenceTransformer(str(tmp_path), device="cpu").float()
    np.testing.assert_allclose(found, oracle.encode(texts), atol=1e-4 if dtype == "float32" else 1e-2)
    assert peak_bytes is not None, "this driver does not list memory by process"
    planned_bytes = encoder_bytes(model, card)
    print(f"\n{family} on {card.name}: planned {planned_bytes // MIB} MiB, peak {peak_bytes // MIB}")
    assert model.weights_bytes < peak_bytes <= planned_bytes
