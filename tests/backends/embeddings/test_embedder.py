import asyncio
import os
import signal

import numpy as np
import psutil
import pytest

from backends.errors import GenerationError, ModelUnavailableError, QueueFullError, WorkerError
from loaders.fingerprint import take_fingerprint
from loaders.limits import LimitSettings
from tests.support.embeddings import make_encoder, read_model, running_embedder, vectors_of, write_json

pytestmark = pytest.mark.slow

LIMITS = LimitSettings()
ENDLESS = ["a b c " * 100] * 1_000_000


async def in_hand(embedder, texts):
    task = asyncio.create_task(embedder.embed(texts, LIMITS))
    await asyncio.sleep(0.05)
    return task


def test_a_worker_is_shared_restarted_and_drained(tmp_path):
    """One story, since each start of a worker takes seconds."""

    async def story():
        async with running_embedder(read_model(make_encoder(tmp_path))) as embedder:
            expected = vectors_of(await embedder.embed(["hello"], LIMITS))
            endless = await in_hand(embedder, ENDLESS)
            assert np.allclose(vectors_of(await embedder.embed(["hello"], LIMITS)), expected, atol=1e-6)
            second = await in_hand(embedder, ENDLESS)
            with pytest.raises(QueueFullError, match="max_queued_requests"):
                await embedder.embed(["hello"], LimitSettings(max_queued_requests=1))

            endless.cancel()
            second.cancel()
            await embedder.embed(["hello"], LIMITS)
            worker = psutil.Process(embedder.pid)
            worker.cpu_percent()
            await asyncio.sleep(0.5)
            assert worker.cpu_percent() < 20

            endless = await in_hand(embedder, ENDLESS)
            worker.kill()
            with pytest.raises(GenerationError, match=r"serving failed on device 0.*was killed"):
                await endless
            assert "was killed" in embedder.error
            with pytest.raises(ModelUnavailableError, match="max_wait_s"):
                await embedder.embed(["hello"], LimitSettings(max_wait_s=0.01))
            assert np.allclose(vectors_of(await embedder.embed(["hello"], LIMITS)), expected, atol=1e-6)
            assert (embedder.error, embedder.restarts) == (None, 1)

            pid, last = embedder.pid, await in_hand(embedder, ENDLESS[:1000])
            await embedder.stop()
            assert len(await last) == 1000
            assert not psutil.pid_exists(pid)
            with pytest.raises(ModelUnavailableError, match="not loaded"):
                await embedder.embed(["hello"], LIMITS)

    asyncio.run(story())


def test_a_frozen_worker_fails_its_request_and_a_folders_code_is_never_run(tmp_path):
    async def story():
        async with running_embedder(read_model(make_encoder(tmp_path))) as embedder:
            # The restart finds a model that only the folder's own code could build.
            (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
            own_classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
            write_json(tmp_path / "config.json", {"model_type": "own", "auto_map": own_classes})
            trusting = {"trust_remote_code": True}
            write_json(
                tmp_path / "sentence_bert_config.json", {"config_args": trusting, "model_args": trusting}
            )
            embedder.fingerprint = take_fingerprint(tmp_path)  # or the restart would refuse them unread

            os.kill(embedder.pid, signal.SIGSTOP)
            with pytest.raises(GenerationError, match="is frozen"):
                await embedder.embed(["hello"], LIMITS)
            for kind in (GenerationError, ModelUnavailableError):  # held for the restart, then turned away
                with pytest.raises(kind, match=r"weight reading failed.*needs its own code"):
                    await embedder.embed(["hello"], LIMITS)
        assert not (tmp_path / "ran").exists()

    asyncio.run(story())


def test_a_start_that_outlasts_its_deadline_names_the_stage_and_leaves_no_worker(tmp_path):
    async def story():
        async with running_embedder(read_model(make_encoder(tmp_path)), load_timeout_s=0.3):
            pass

    before = psutil.Process().children()
    with pytest.raises(WorkerError, match=r"process start failed.*hardware.load_timeout_s"):
        asyncio.run(story())
    assert set(psutil.Process().children()) <= set(before)
