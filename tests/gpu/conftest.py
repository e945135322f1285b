"""These tests use the machine's own cards where it has enough of them, and else cut the first into pieces."""

import shutil

import pytest
import torch

from loaders.devices.device import GIB
from loaders.devices.inventory import read_inventory
from loaders.settings.hardware import HardwareSettings
from scripts.random_model import make_random_model


def pytest_itemcollected(item):
    """Called for this folder's tests alone, so none of them can be left unmarked."""
    item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """Only the latest is kept: the full-size ones would not fit on a disk together."""
    made = {}

    def make(shape, **options):
        key = (shape, *options.items())
        if key not in made:
            while made:
                shutil.rmtree(made.popitem()[1])
            made[key] = make_random_model(shape, tmp_path_factory.mktemp("gpu") / shape, **options)
            torch.cuda.empty_cache()
        return made[key]

    yield make
    for folder in made.values():
        shutil.rmtree(folder)


@pytest.fixture
def on_cards():
    def configure(count, memory_gib, **hardware):
        """A config whose models get `count` devices of that size."""
        torch.cuda.empty_cache()
        cards = read_inventory(HardwareSettings())
        if len(cards) >= count and all(card.free_bytes >= memory_gib * GIB * 0.95 for card in cards[:count]):
            print(f"\non {count} physical: {', '.join(card.name for card in cards[:count])}")
            return {"hardware": hardware, "model": {"gpu_split": [memory_gib] * count}}
        if cards[0].free_bytes < count * memory_gib * GIB:
            pytest.skip(f"needs {count} x {memory_gib} GiB")
        print(f"\non one {cards[0].name}, cut into {count} x {memory_gib} GiB")
        pieces = [{"device": "cuda:0", "memory_gib": memory_gib}] * count
        return {"hardware": {"virtual_gpus": pieces, **hardware}, "model": {}}

    return configure
