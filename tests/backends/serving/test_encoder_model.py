import asyncio
import os
import random
import signal
from dataclasses import replace

import numpy as np
import psutil
import pytest

from backends.errors import GenerationError, ModelUnavailableError, QueueFullError, WorkerError
from loaders.process.child import start_child
from loaders.settings.limits import LimitSettings
from loaders.sources.encoder import encoder_fingerprint
from tests.support.embedder import running_embedder
from tests.support.embeddings import make_encoder, read_model, vectors_of, write_json
from tests.support.fake_worker import FakeLauncher

pytestmark = pytest.mark.slow

LIMITS = LimitSettings()
ENDLESS = ["a b c " * 100] * 1_000_000


def pid_of(embedder):
    return embedder.replicas[0].group.workers[0].process.pid


async def submit(embedder, texts):
    task = asyncio.create_task(embedder.embed(texts, LIMITS))
    await asyncio.sleep(0.05)
    return task


def test_a_worker_is_shared_restarted_and_drained(tmp_path):
    """These share one test, since each start of a worker takes seconds."""

    async def scenario():
        async with running_embedder(read_model(make_encoder(tmp_path))) as embedder:
            (replica,) = embedder.replicas
            expected = vectors_of(await embedder.embed(["hello"], LIMITS))
            endless = await submit(embedder, ENDLESS)
            assert np.allclose(vectors_of(await embedder.embed(["hello"], LIMITS)), expected, atol=1e-6)
            second = await submit(embedder, ENDLESS)
            with pytest.raises(QueueFullError, match="max_queued_requests"):
                await embedder.embed(["hello"], LimitSettings(max_queued_requests=1))

            endless.cancel()
            second.cancel()
            await embedder.embed(["hello"], LIMITS)
            worker = psutil.Process(pid_of(embedder))
            worker.cpu_percent()
            await asyncio.sleep(0.5)
            assert worker.cpu_percent() < 20

            endless = await submit(embedder, ENDLESS)
            worker.kill()
            with pytest.raises(GenerationError, match=r"serving failed on device 0.*was killed"):
                await endless
            assert "was killed" in replica.error
            with pytest.raises(ModelUnavailableError, match="max_wait_s"):
                await embedder.embed(["hello"], LimitSettings(max_wait_s=0.01))
            assert np.allclose(vectors_of(await embedder.embed(["hello"], LIMITS)), expected, atol=1e-6)
            assert (replica.error, replica.restarts) == (None, 1)

            pid, last = pid_of(embedder), await submit(embedder, ENDLESS[:1000])
            await embedder.drain(replica)
            await embedder.remove_replica(replica, "It is not loaded.")
            assert len(await last) == 1000
            assert not psutil.pid_exists(pid)
            with pytest.raises(ModelUnavailableError, match="not loaded"):
                await embedder.embed(["hello"], LIMITS)

    asyncio.run(scenario())


def test_a_frozen_worker_fails_its_request_and_a_folders_code_is_never_run(tmp_path):
    async def scenario():
        async with running_embedder(read_model(make_encoder(tmp_path))) as embedder:
            # The restart finds a model that only the folder's own code could build.
            (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
            own_classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
            write_json(tmp_path / "config.json", {"model_type": "own", "auto_map": own_classes})
            trusting = {"trust_remote_code": True}
            write_json(
                tmp_path / "sentence_bert_config.json", {"config_args": trusting, "model_args": trusting}
            )
            # With the old fingerprint, the restart would refuse the files without reading them.
            embedder.launch_spec = replace(
                embedder.launch_spec, fingerprints=(encoder_fingerprint(tmp_path),)
            )

            os.kill(pid_of(embedder), signal.SIGSTOP)
            with pytest.raises(GenerationError, match="is frozen"):
                await embedder.embed(["hello"], LIMITS)
            for kind in (GenerationError, ModelUnavailableError):  # held for the restart, then turned away
                with pytest.raises(kind, match=r"weight reading failed.*needs its own code"):
                    await embedder.embed(["hello"], LIMITS)
        assert not (tmp_path / "ran").exists()

    asyncio.run(scenario())


def test_a_start_that_outlasts_its_deadline_names_the_phase_and_leaves_no_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("backends.serving.launcher.start_child", start_child)  # a forked one starts too fast

    async def scenario():
        async with running_embedder(read_model(make_encoder(tmp_path)), load_timeout_s=0.3):
            pass

    before = psutil.Process().children()
    with pytest.raises(WorkerError, match=r"process start failed.*hardware.load_timeout_s"):
        asyncio.run(scenario())
    assert set(psutil.Process().children()) <= set(before)


def test_a_hung_worker_is_restarted_though_its_client_has_left(tmp_path):
    async def scenario():
        launcher = FakeLauncher(random.Random(0))
        model = read_model(make_encoder(tmp_path))
        async with running_embedder(model, launcher=launcher, step_timeout_s=1) as embedder:
            launcher.workers[0].hang()
            (await submit(embedder, ["hello"])).cancel()
            async with asyncio.timeout(30):
                while launcher.num_started < 2:
                    await asyncio.sleep(0.05)
            assert len(await embedder.embed(["hello"], LIMITS)) == 1

    asyncio.run(scenario())
