"""The daemon's own parts, wired as in the server, on fake workers and a hub that a test can hold up."""

import asyncio
import json
import random
import threading

from backends.protocol.requests import Request
from daemon.config.load import load_config
from daemon.reconciler.admin import Admin
from daemon.reconciler.context_updater import ContextUpdater, http_options
from daemon.reconciler.reconciler import Reconciler
from daemon.reconciler.reloader import FileFollower, Reloader
from endpoints.generation.context import AppContext
from tests.support.fake_worker import FakeLauncher, token_of
from tests.support.serving import virtual_cpus

TOKENS = 6
HANG_S = 60


async def until(condition):
    async with asyncio.timeout(HANG_S):
        while not condition():
            await asyncio.sleep(0.002)


class HeldHub:
    """The repository OWNER/NAME is the folder NAME. Its weights arrive only while the hub is open."""

    def __init__(self, model_dir, monkeypatch):
        self.is_open = threading.Event()
        self.waiting, self.failing = [], set()
        self._model_dir, self._complete = model_dir, set()
        monkeypatch.setattr("loaders.sources.hub._find_cached", self._cached)
        monkeypatch.setattr("loaders.sources.hub._download", self._download)

    def _cached(self, hub_id, quantization, download):
        is_cached = download == "config" or hub_id in self._complete
        return self._model_dir / hub_id.partition("/")[2] if is_cached else None

    def _download(self, hub_id, quantization, key, download):
        self.waiting.append(hub_id)
        self.is_open.wait()
        self.waiting.remove(hub_id)
        if hub_id in self.failing:
            raise OSError("the connection was lost")
        self._complete.add(hub_id)
        return self._cached(hub_id, quantization, download)


class Rig:
    def __init__(self, home, model_dir, monkeypatch, memory_gib, models, seed=0, **sections):
        self.home, self.model_dir = home, model_dir
        self.hub, self.launcher = HeldHub(model_dir, monkeypatch), FakeLauncher(random.Random(seed))
        model = {"model_dir": model_dir, "max_batch_size": 4, "max_seq_len": 256}
        self.config = {"hardware": virtual_cpus(*memory_gib), "model": model}
        self.write(models=models, **sections)

    def run(self, scenario):
        """The scenario begins together with the start-up."""

        async def serve():
            loaded = self._read()
            self.reconciler = Reconciler(loaded, self.launcher)
            self.registry, self.reloader = self.reconciler.registry, Reloader(self.reconciler, self._read)
            self.admin = Admin(self.reconciler, self.reloader)
            self.context = AppContext(http_options(loaded.config), self.registry, self.admin, self.home)
            self.context_updater = ContextUpdater(self.context, loaded, on_loopback=True)
            self.reconciler.on_config = self.context_updater.apply
            FileFollower(loaded.path, self.reconciler, self.reloader, self.context_updater)
            self.start_up = self.reloader.start_up()
            try:
                async with asyncio.timeout(3 * HANG_S):
                    await scenario()
            finally:
                self.release()
                await self.reconciler.stop()

        asyncio.run(serve())
        assert not self.launcher.workers and not self.launcher.overcommitted

    def release(self):
        self.hub.is_open.set()
        self.launcher.held_steps, self.launcher.held_loads = set(), set()

    def save(self, **sections):
        """Replaces these sections of the file at once. Await the result to reload it."""
        self.write(**sections)
        return self.admin.reload()

    async def load(self, model_name, keep_others=True, skip_queue=False, **fields):
        options = {key: fields.pop(key) for key in ("keep_settings", "if_revision") if key in fields}
        fields["model_name"] = model_name
        await (
            await self.admin.load(fields, keep_others=keep_others, skip_queue=skip_queue, **options)
        ).outcome

    async def generate(self, model_id):
        """Returns the token of a whole answer, which must all come from one version of the model."""
        async with self.registry.use(model_id) as model:
            with model.generate([Request([1, 2, 3], TOKENS)]) as generation:
                tokens = [output.token_id async for outputs in generation for _, output in outputs]
        assert tokens == [token_of(model.folder)] * TOKENS
        return tokens[0]

    def states(self):
        return {key: entry.state for key, entry in self.registry.all_entries().items()}

    def write(self, **sections):
        self.config |= sections
        (new := self.home / "config.new").write_text(json.dumps(self.config, default=str))
        new.replace(self.home / "config.yml")

    def _read(self):
        return load_config(self.home / "config.yml", environment={})
