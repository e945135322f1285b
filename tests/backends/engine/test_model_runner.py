"""The runner's use of CUDA graphs, with a fake graph that records calls so that no GPU is needed."""

import torch

from backends.distributed.groups import ProcessGroups
from backends.engine.batch_builder import dummy_batch
from backends.engine.model_runner import ModelRunner
from loaders.planner.plan import EngineLimits
from tests.support.engine import load
from tests.support.families import save_model


@torch.inference_mode()
def test_graphs_share_the_largest_ones_pool_and_replay_only_for_decode_steps(tmp_path, monkeypatch):
    calls, graphs = [], []

    class FakeGraph:
        def __init__(self):
            self.index = len(graphs)
            graphs.append(self)

        def pool(self):
            return f"pool {self.index}"

        def capture_begin(self, pool, capture_error_mode):
            calls.append(f"begin in {pool}")

        def capture_end(self):
            calls.append("end")

        def replay(self):
            calls.append(f"replay {self.index}")

    model = load(save_model(tmp_path, num_hidden_layers=1))[0]
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(model, "forward", lambda hidden, *_: calls.append(f"forward {len(hidden)}"))
    runner = ModelRunner(model, ProcessGroups(), EngineLimits(64, 4, 64), 1, graph_sizes=[2, 4])
    runner.capture_graphs(warm_up=True)
    assert calls[:4] == ["forward 4", "begin in None", "forward 4", "end"]
    assert calls[4:] == ["forward 2", "begin in pool 0", "forward 2", "end"]

    calls.clear()
    for step in (dummy_batch(2), dummy_batch(4), dummy_batch(3), dummy_batch(0, 4), dummy_batch(2, 2)):
        runner.run(step)
    assert calls == ["replay 1", "replay 0", "forward 3", "forward 4", "forward 4"]
