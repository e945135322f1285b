"""The real reconciler, planner and registry, driven at random on fake workers while clients keep asking.

Saves and admin calls overlap. Downloads, loads and drains are held up, and keys are edited meanwhile.
For a longer run, set RECONCILER_SEEDS=START:STOP.
"""

import asyncio
import os
import random
from array import array
from collections import Counter

import pytest

from backends.errors import (
    GenerationError,
    ModelUnavailableError,
    RefusedChangeError,
    UnknownModelError,
    WrongTaskError,
)
from backends.serving.entry import PendingChange
from backends.serving.replica import ReplicaState
from loaders.planner.plan import blocks_for
from loaders.settings.model import EMBEDDING_KEY
from scripts.random_model import make_random_model
from tests.daemon.reconciler.rig import Rig, until
from tests.support.embeddings import make_cross_encoder, make_encoder
from tests.support.fake_worker import token_of

SEEDS = range(*map(int, os.environ.get("RECONCILER_SEEDS", "0:6").split(":")))
IDS = ("x", "y", "z")
ENCODER_IDS = ("u", "v", "w")
ENCODER_TASKS = {"e": "embed", "f": "embed", "r": "rerank", "s": "rerank"}
MIN_ROUNDS, MAX_ROUNDS = 8, 200
# Timing decides which round has these, so a simulation goes on until it has seen them all.
EVENTS = (
    *("changes", "answers", "overlaps", "rests with several encoders"),
    *(f"key edits in a {phase}" for phase in ("download", "load", "drain")),
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulation")
    for name in ("a", "c", "d", "broken"):
        make_random_model("tiny", folder / name)
    for name, task in ENCODER_TASKS.items():
        (make_encoder if task == "embed" else make_cross_encoder)(folder / name)
    return folder


class Simulation(Rig):
    def __init__(self, seed, folders, home, monkeypatch):
        self.rng = rng = random.Random(seed)
        # A device of 0.1 GiB holds one tiny model, so most swaps have to drain before they load.
        memory_gib = rng.choices([0.1, 0.16, 0.3], k=rng.randint(1, 4))
        # The clients and the workers draw from their own generators, so their timing changes no action.
        super().__init__(home, folders, monkeypatch, memory_gib, [{"id": "x", "model_name": "a"}], seed)
        self.devices = range(len(memory_gib))
        self.crashes = seed % 2 == 1
        self.seen = Counter()

    def random_model(self, model_id):
        rng = self.rng
        if rng.random() < (0.9 if model_id in ENCODER_IDS else 0.1):  # so an id sometimes changes its task
            device = rng.choice(["cpu", "auto"])
            return {"id": model_id, "model_name": rng.choice(list(ENCODER_TASKS)), "encoder_device": device}
        model = {"id": model_id, "model_name": rng.choice(["a", "a", "a", "c", "c", "d", "broken"])}
        if (kind := rng.random()) < 0.25:
            model["gpu_strategy"] = rng.choice(["replicas", "tensor", "layers"])
        elif kind < 0.75:
            model["gpus"] = [rng.choice(self.devices)]
        if rng.random() < 0.3:
            model["cache_size"] = 256  # which leaves room for another change on its device
        return model

    def random_change(self):
        """Returns a coroutine. A save is written at once."""
        rng, kind = self.rng, self.rng.random()
        if kind < 0.45:
            models = [self.random_model(model_id) for model_id in IDS[: rng.randint(1, 3)]]
            if (source := rng.random()) < 0.4:
                models[0] = {"id": "x", "model_name": f"owner{rng.randrange(10**6)}/{rng.choice('acd')}"}
            elif source < 0.5:
                models[-1]["model_name"] = "absent"
            models += map(self.random_model, rng.sample(ENCODER_IDS, rng.randint(0, 3)))
            for model in models[1:]:
                model["load"] = rng.choice(["startup", "on_demand"])
            embeddings = {}
            if name := rng.choice([None, None, None, "e", "f", "r"]):
                device = rng.choice(["cpu", "cuda"])
                embeddings = {"embedding_model_name": self.model_dir / name, "embeddings_device": device}
            return self.save(models=models, embeddings=embeddings)
        skip_queue = self.crashes and rng.random() < 0.3
        if kind < 0.8:
            fields = self.random_model(rng.choice(IDS + ENCODER_IDS))
            return self.load(**fields, keep_others=rng.random() < 0.7, skip_queue=skip_queue)
        return self.admin.unload(rng.choice(IDS + ENCODER_IDS), skip_queue=skip_queue)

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

    async def ask(self, request):
        try:
            await request
            self.seen["answers"] += 1
        except (UnknownModelError, ModelUnavailableError, WrongTaskError):
            self.seen["refused requests"] += 1
        except GenerationError:
            assert self.crashes, "a change lost a request that had been accepted"

    async def client(self, rng, done):
        while not done.is_set():
            if rng.random() < 0.4:
                await self.ask(self.encode(rng.choice([None, *ENCODER_IDS]), rng.choice(["embed", "rerank"])))
            else:
                await self.ask(self.generate(rng.choice(IDS)))
            await asyncio.sleep(rng.uniform(0, 0.02))

    async def apply(self, change):
        try:
            await change
        except (RefusedChangeError, ModelUnavailableError):
            self.seen["refused changes"] += 1
            return False
        self.seen["changes"] += 1
        return True

    def held_phases(self):
        held_loads, held_steps = self.launcher.held_loads, self.launcher.held_steps
        phases = {"download"} if self.hub.waiting else set()
        for replica in self.registry.all_replicas():
            if replica.state is ReplicaState.STARTING and replica.plan.device_indices & held_loads:
                phases.add("load")
            elif replica.load and not replica.is_active and replica.plan.device_indices <= held_steps:
                phases.add("drain")
        return phases

    async def edit_keys(self):
        """Whatever is held up stays so until this returns, so it hangs if a key edit waits for a model."""
        phases = self.held_phases()
        key = f"key-{self.rng.randrange(10**9)}"
        (keys_file := self.home / f"{key}.yml").write_text(f"api_key: {key}\nadmin_key: admin\n")
        save = asyncio.create_task(self.apply(self.save(network={"api_tokens_file": keys_file})))
        await until(lambda: self.context.keys.api_keys == (key,) or save.done())
        # Only a file that is refused at once, such as one that does not fit, may leave the old keys.
        assert self.context.keys.api_keys == (key,) or not save.result()
        if self.context.keys.api_keys == (key,):
            self.seen.update(f"key edits in a {phase}" for phase in phases)

        self.reconciler.settings.keys_file.write_text(f"api_key: next-{key}\nadmin_key: admin\n")
        self.context_updater.reread([self.reconciler.settings.keys_file])
        assert self.context.keys.api_keys == (f"next-{key}",)
        return save

    async def play_round(self):
        rng, done = self.rng, asyncio.Event()
        clients = [asyncio.create_task(self.client(random.Random(rng.random()), done)) for _ in range(3)]
        self.launcher.held_steps = {index for index in self.devices if rng.random() < 0.7}
        self.launcher.held_loads = {index for index in self.devices if rng.random() < 0.3}
        self.hub.is_open.clear()
        for entry in self.registry.entries():
            if entry.is_serving:  # so that it has something to drain
                clients.append(asyncio.create_task(self.ask(self.generate(entry.id))))
        changes = []
        for _ in range(rng.randint(1, 4)):
            await asyncio.sleep(rng.uniform(0, 0.05))
            self.seen["overlaps"] += any(not change.done() for change in changes)
            changes.append(asyncio.create_task(self.apply(self.random_change())))
        await asyncio.wait(changes, timeout=rng.uniform(0, 0.2))
        victim, crashes, edits_keys = rng.randrange(100), rng.random() < 0.4, rng.random() < 0.8
        if self.crashes and crashes and (workers := self.launcher.workers):
            workers[victim % len(workers)].crash()
            self.seen["crashes"] += 1
        if edits_keys:
            changes.append(await self.edit_keys())
        self.release()
        await asyncio.gather(*changes)
        done.set()
        await asyncio.gather(*clients)

    async def check_at_rest(self):
        """Exactly the current plan runs, and each name gives its own model's answer."""
        await until(lambda: not self.reloader.status.applying)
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
        assert launch_specs.keys() == self.reconciler.current.desired.running.keys()
        assert self.registry.all_entries().keys() == self.reconciler.current.desired.all_models.keys()
        assert all(entry.change is PendingChange.NONE for entry in self.registry.all_entries().values())
        for key, launch_spec in launch_specs.items():
            task = ENCODER_TASKS.get(launch_spec.model.folder.name)
            name = None if key == EMBEDDING_KEY else key
            answer = await (self.encode(name, task) if task else self.generate(key))
            assert answer == token_of(launch_spec.model.folder)
        self.seen["rests with several encoders"] += len(self.reconciler.current.plan.encoders) > 1
        await self.admin.unload("nothing", skip_queue=False)
        assert self.launcher.num_started == started, "a change of nothing restarted workers"

    async def play(self):
        await self.start_up
        for played in range(MAX_ROUNDS):
            if played >= MIN_ROUNDS and all(self.seen[event] for event in EVENTS):
                break
            async with asyncio.timeout(60):  # only a hang gets there
                await self.play_round()
                await self.check_at_rest()
            assert not self.launcher.overcommitted


@pytest.mark.parametrize("seed", SEEDS)
def test_random_changes_keep_to_the_plan_and_lose_no_request(tmp_path, monkeypatch, caplog, folders, seed):
    monkeypatch.setattr("backends.serving.replica._MIN_BACK_OFF_S", 0.005)
    simulation = Simulation(seed, folders, tmp_path, monkeypatch)
    simulation.run(simulation.play)
    print(simulation.seen)
    assert all(simulation.seen[event] for event in EVENTS)
    assert not [record for record in caplog.records if record.exc_info]
