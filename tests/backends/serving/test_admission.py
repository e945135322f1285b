"""The queue's limits and the encoders' turns, with the real registry on fake workers."""

import asyncio
import json
import random
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import product

import pytest

from backends.errors import QueueFullError
from backends.protocol.requests import Request
from backends.serving.admission import MIN_QUEUED_TOKENS, Admission, check_queued_requests
from daemon.config.load import load_config
from daemon.reconciler.reconciler import Reconciler
from loaders.settings.limits import LimitSettings
from tests.support.embedder import running_embedder
from tests.support.embeddings import make_encoder, read_model
from tests.support.fake_worker import FakeLauncher
from tests.support.serving import virtual_cpus

SLOTS = 2


@pytest.fixture
def serve(tiny_folder, tmp_path):
    @asynccontextmanager
    async def serve(load="startup", **limits):
        model = {
            "id": "m",
            "model_name": tiny_folder,
            "max_batch_size": SLOTS,
            "max_seq_len": 256,
            "load": load,
        }
        config = {"hardware": virtual_cpus(0.3), "models": [model], "limits": limits}
        (file := tmp_path / "config.yml").write_text(json.dumps(config, default=str))
        reconciler = Reconciler(load_config(file, environment={}), FakeLauncher(random.Random(0)))
        try:
            await reconciler.start()
            yield reconciler.registry
        finally:
            await reconciler.stop()

    return serve


async def send_until_refused(registry, held, caller, sequences):
    """Returns how many requests were accepted, which stay open, and the refusal."""
    for accepted in range(100):
        try:
            async with AsyncExitStack() as request:
                model = await request.enter_async_context(registry.use("m", caller))
                request.enter_context(registry.submit(model, [Request([1], 200)] * sequences, caller, ""))
                held.push_async_exit(request.pop_all())
        except QueueFullError as error:
            return accepted, str(error)
    raise AssertionError("the queue has no limit")


@pytest.mark.parametrize(
    ("limits", "named"),
    [
        ({"max_queued_requests": 6 - SLOTS}, "limits.max_queued_requests"),
        ({"max_queued_tokens": 6 * 1100 * MIN_QUEUED_TOKENS}, "limits.max_queued_tokens"),
    ],
)
def test_a_queue_of_six_large_requests_still_takes_an_equal_share_from_other_keys(serve, limits, named):
    async def scenario():
        async with serve(**limits) as registry:
            for _ in range(2):  # The second round finds all the room that the first gave back.
                async with AsyncExitStack() as held:
                    for caller, share in (("ann", 6), ("bo", 3), ("cy", 2), ("ann", 0)):
                        accepted, refusal = await send_until_refused(registry, held, caller, 1100)
                        assert accepted == share and named in refusal

    asyncio.run(scenario())


def test_requests_that_wait_for_a_load_share_the_queue_too(serve):
    async def ask(registry, caller):
        with suppress(QueueFullError):
            async with registry.use("m", caller):
                return caller

    async def scenario():
        async with serve("on_demand", max_queued_requests=4) as registry:
            return await asyncio.gather(*(ask(registry, caller) for caller in ["ann"] * 9 + ["bo"] * 9))

    assert Counter(asyncio.run(scenario())) == {"ann": 4, "bo": 2, None: 12}


def test_a_thousand_keys_fill_the_queue_to_a_small_multiple_of_its_limit():
    requests, limits = Counter(), LimitSettings(max_queued_requests=2048)
    for caller in map(str, range(1000)):
        with suppress(QueueFullError):
            while True:
                check_queued_requests("m", requests, caller, 0, limits)
                requests[caller] += 1
    assert len(requests) == 1000 and requests.total() < 8 * 2048


def test_no_salt_leads_into_another_callers_namespace():
    pairs = list(product(["", "a", "ab"], ["", "b", "a", "ab"]))
    separate, shared = (Admission(True, (), LimitSettings(), shares) for shares in (False, True))
    assert len({separate.cache_namespace(*pair) for pair in pairs}) == len(pairs)
    assert len({shared.cache_namespace(*pair) for pair in pairs}) == 4
    assert shared.cache_namespace("a", "b") == shared.cache_namespace("ab", "b")


def test_an_encoder_fills_its_batches_by_key_and_refuses_only_the_key_that_filled_its_queue(tmp_path):
    limits, encoded = LimitSettings(max_queued_requests=39), []

    async def scenario():
        launcher = FakeLauncher(random.Random(0))
        async with running_embedder(read_model(make_encoder(tmp_path)), launcher=launcher) as embedder:

            def embed(caller):
                return embedder.embed(["a"] * 20, limits, None, caller, lambda _: encoded.append(caller))

            return await asyncio.gather(*map(embed, ["ann"] * 41 + ["bo"]), return_exceptions=True)

    results = asyncio.run(scenario())
    assert [isinstance(result, QueueFullError) for result in results] == [False] * 40 + [True, False]
    assert encoded[:40] == ["ann", "bo"] * 20
