"""The real reconciler, planner and registry, driven at random on fake workers while clients keep asking."""

import asyncio
import json
import random
from array import array
from collections import Counter
from contextlib import suppress

import pytest

from backends.errors import (
    GenerationError,
    ModelUnavailableError,
    RefusedChangeError,
    UnknownModelError,
    WrongTaskError,
)
from backends.protocol.requests import Request
from backends.serving.entry import PendingChange
from daemon.config.load import load_config
from daemon.config.model_overrides import resolve_load_request
from daemon.reconciler.reconciler import Change, Reconciler
from daemon.reconciler.resolve import read_task
from loaders.planner.plan import blocks_for
from loaders.settings.model import EMBEDDING_KEY
from scripts.random_model import make_random_model
from tests.support.embeddings import make_cross_encoder, make_encoder
from tests.support.fake_worker import FakeLauncher, token_of
from tests.support.serving import virtual_cpus

IDS = ("x", "y", "z")
ENCODER_IDS = ("u", "v", "w")
ENCODER_TASKS = {"e": "embed", "f": "embed", "r": "rerank", "s": "rerank"}
ROUNDS = 12
TOKENS = 6


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulation")
    for name in ("a", "c", "d", "broken"):
        make_random_model("tiny", folder / name)
    for name, task in ENCODER_TASKS.items():
        (make_encoder if task == "embed" else make_cross_encoder)(folder / name)
    return folder


class Simulation:
    def __init__(self, seed, folders, config_file):
        self.rng = rng = random.Random(seed)
        self.folders, self.config_file = folders, config_file
        # A device of 0.1 GiB holds one tiny model, so most swaps have to drain before they load.
        self.hardware = virtual_cpus(*rng.choices([0.1, 0.16, 0.3], k=rng.randint(1, 3)))
        self.crashes = seed % 2 == 1
        # The clients and the workers draw from their own generators, so their timing changes no action.
        self.launcher = FakeLauncher(random.Random(seed))
        self.reconciler = Reconciler(self.load({"models": [{"id": "x", "model_name": "a"}]}), self.launcher)
        self.registry = self.reconciler.registry
        self.seen = Counter()

    def load(self, sections):
        model = {"model_dir": self.folders, "max_batch_size": 4, "max_seq_len": 256}
        config = {"hardware": self.hardware, "model": model, **sections}
        self.config_file.write_text(json.dumps(config, default=str))
        return load_config(self.config_file, environment={})

    def random_model(self, model_id):
        rng = self.rng
        if rng.random() < (0.9 if model_id in ENCODER_IDS else 0.1):  # so an id sometimes changes its task
            device = rng.choice(["cpu", "auto"])
            return {"id": model_id, "model_name": rng.choice(list(ENCODER_TASKS)), "encoder_device": device}
        model = {"id": model_id, "model_name": rng.choice(["a", "a", "a", "c", "c", "d", "broken"])}
        if rng.random() < 0.3:
            model["gpu_strategy"] = rng.choice(["replicas", "tensor", "layers"])
        return model

    def random_change(self):
        rng, kind = self.rng, self.rng.random()
        if kind < 0.6:
            models = [self.random_model(model_id) for model_id in IDS[: rng.randint(1, 3)]]
            models += map(self.random_model, rng.sample(ENCODER_IDS, rng.randint(0, 3)))
            for model in models[1:]:
                model["load"] = rng.choice(["startup", "on_demand"])
            sections = {"models": models}
            if name := rng.choice([None, None, None, "e", "f", "r"]):
                device = rng.choice(["cpu", "cuda"])
                sections["embeddings"] = {
                    "embedding_model_name": self.folders / name,
                    "embeddings_device": device,
                }
            return Change.reload(self.load(sections))
        if kind < 0.85:
            fields, keep_others = self.random_model(rng.choice(IDS + ENCODER_IDS)), rng.random() < 0.7

            def edit(desired):
                settings, _ = resolve_load_request(desired.loaded, fields)
                return desired.with_load(fields, settings, keep_others, read_task(fields["id"], settings))

            return Change(edit, reread=(fields["id"],))
        model_id = rng.choice(IDS + ENCODER_IDS)
        return Change(lambda desired: desired.with_unload(model_id))

    async def generate(self, model_id):
        """The tokens of a whole answer, which must all come from one version of the model."""
        async with self.registry.use(model_id) as model:
            with model.generate([Request([1, 2, 3], TOKENS)]) as generation:
                tokens = [output.token_id async for outputs in generation for _, output in outputs]
        assert tokens == [token_of(model.folder)] * TOKENS
        return tokens[0]

    async def encode(self, name, task):
        """The answer must come from a folder of that task, and from the model that was named."""
        if not (encoder := await self.registry.find_encoder(name, task)):
            return None
        limits = self.registry.admission.limits
        (output,) = await (
            encoder.embed(["a"], limits) if task == "embed" else encoder.score("q", ["a"], limits)
        )
        answer = int(array("f", output.vector)[0])
        assert ENCODER_TASKS[chr(answer)] == task and name in (None, encoder.id)
        self.seen[task] += 1
        return answer

    async def client(self, rng, done):
        while not done.is_set():
            try:
                if rng.random() < 0.4:
                    await self.encode(rng.choice([None, *ENCODER_IDS]), rng.choice(["embed", "rerank"]))
                else:
                    await self.generate(rng.choice(IDS))
                self.seen["answers"] += 1
            except (UnknownModelError, ModelUnavailableError, WrongTaskError):
                self.seen["refused requests"] += 1
            except GenerationError:
                assert self.crashes, "a change lost a request that had been accepted"
            await asyncio.sleep(rng.uniform(0, 0.02))

    async def apply(self, change):
        try:
            await self.reconciler.apply(change)
            self.seen["changes"] += 1
        except RefusedChangeError:
            self.seen["refused changes"] += 1

    async def play_round(self):
        rng, done = self.rng, asyncio.Event()
        clients = [asyncio.create_task(self.client(random.Random(rng.random()), done)) for _ in range(3)]
        change = asyncio.create_task(self.apply(self.random_change()))
        await asyncio.sleep(rng.uniform(0, 0.05))
        victim, disturbance = rng.randrange(100), rng.random()
        if self.crashes and disturbance < 0.4 and (workers := self.launcher.workers):
            workers[victim % len(workers)].crash()
            self.seen["crashes"] += 1
        elif self.crashes and disturbance < 0.7:
            # A newer save cancels a load that is under way, as the reloader has it.
            change.cancel()
            await self.apply(self.random_change())
        with suppress(asyncio.CancelledError):
            await change
        done.set()
        await asyncio.gather(*clients)

    async def check_at_rest(self):
        """Exactly the current plan runs, and each name gives its own model's answer."""
        await self.reconciler.apply(Change(lambda desired: desired))  # waits for on-demand loads
        while not all(replica.is_serving for replica in self.registry.all_replicas()) or len(
            self.launcher.workers
        ) != sum(len(replica.plan.shards) for replica in self.registry.all_replicas()):
            await asyncio.sleep(0.005)  # for a restart
        launch_specs, started = self.reconciler.current.launch_specs, self.launcher.num_started
        planned = [
            (str(launch_spec.model.folder), shard.device.index, blocks_for(replica.cache_tokens))
            for launch_spec in launch_specs.values()
            for replica in launch_spec.plan.replicas
            for shard in replica.shards
        ]
        running = [
            (worker.folder, worker.device.index, worker.num_blocks) for worker in self.launcher.workers
        ]
        assert sorted(running) == sorted(planned)
        assert all(entry.change is PendingChange.NONE for entry in self.registry.all_entries().values())
        for key, launch_spec in launch_specs.items():
            task = ENCODER_TASKS.get(launch_spec.model.folder.name)
            name = None if key == EMBEDDING_KEY else key
            answer = await (self.encode(name, task) if task else self.generate(key))
            assert answer == token_of(launch_spec.model.folder)
        self.seen["rests with several encoders"] += len(self.reconciler.current.plan.encoders) > 1
        await self.reconciler.apply(Change(lambda desired: desired))
        assert self.launcher.num_started == started, "a change of nothing restarted workers"

    async def run(self):
        try:
            await self.reconciler.start()
            for _ in range(ROUNDS):
                async with asyncio.timeout(60):  # only a hang gets there
                    await self.play_round()
                    await self.check_at_rest()
                assert not self.launcher.overcommitted
        finally:
            await self.reconciler.stop()
        assert not self.launcher.workers


@pytest.mark.parametrize("seed", range(12))
def test_random_changes_keep_to_the_plan_and_lose_no_request(tmp_path, monkeypatch, caplog, folders, seed):
    monkeypatch.setattr("backends.serving.replica._MIN_BACK_OFF_S", 0.005)
    simulation = Simulation(seed, folders, tmp_path / "config.yml")
    asyncio.run(simulation.run())
    print(simulation.seen)
    assert (
        simulation.seen["changes"]
        and simulation.seen["answers"]
        and simulation.seen["rests with several encoders"]
    )
    assert not [record for record in caplog.records if record.exc_info]
