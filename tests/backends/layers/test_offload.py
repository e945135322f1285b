"""Models with weights in host memory, against the same models with everything on the device."""

import random

import pytest
import torch
from msgspec.structs import replace

from backends.kernels.interface import ExpertWeights
from backends.kernels.offload import ReferenceOffloadOps
from backends.layers.offload import ExpertCache, HostExperts, HostTable
from backends.layers.weights import WeightLoader
from backends.protocol.requests import Request
from backends.quantization.ggml import GgmlMatrix
from loaders.models.ffn import MoE
from loaders.models.shard import Span
from loaders.planner.ggml_packing import GgmlPacking
from loaders.planner.plan import Offload
from scripts.random_model import make_random_model, read_shape
from tests.support.engine import GREEDY, generate, load
from tests.support.families import FAMILIES, save_model
from tests.support.quantized_models import quantized_folders

CPU = torch.device("cpu")
PROMPTS = [random.Random(length).choices(range(3, 1024), k=length) for length in (3, 9, 120)]


@pytest.fixture
def load_offloaded(monkeypatch):
    def load_with(folder, offload, **options):
        load_shard = WeightLoader.load_shard
        with monkeypatch.context() as patch:
            patch.setattr(WeightLoader, "load_shard", lambda self, ops: load_shard(self, offload, ops))
            return load(folder, **options)[0]

    return load_with


def moe_layers(spec):
    return tuple(index for index, layer in enumerate(spec.layers) if isinstance(layer.ffn, MoE))


def answers(model, prompts=PROMPTS, count=5):
    """Decodes run beside chunks of a prefill."""
    requests = [Request(prompt, count, GREEDY, top_logprobs=0) for prompt in prompts]
    outputs, _ = generate(model, requests, chunk_size=80)
    return [[(output.token_id, output.logprobs.chosen) for output in own] for own in outputs]


def assert_offloading_changes_nothing(folder, load_offloaded, tables=("embed_tokens",), **options):
    resident = load(folder, **options)[0]
    expected, layers = answers(resident), moe_layers(resident.spec)
    num_held = resident.spec.layers[layers[0]].ffn.held_experts(resident.shard).size
    tables = () if resident.spec.tie_word_embeddings and tables == ("embed_tokens",) else tables
    for offload in (
        Offload(layers, num_held, tables),
        Offload(layers, 2 * num_held),
        Offload(layers[1:], 99),
    ):
        model = load_offloaded(folder, offload, **options)
        assert answers(model) == expected
        assert model.weights.expert_cache.totals[1] > 0


@pytest.mark.parametrize(
    "model_type", ["gpt_oss", "qwen3_next", "qwen4_exp_text", "gemma4_text", "glm4_moe", "nemotron_h"]
)
def test_any_share_of_experts_gives_the_same_logprobs(tmp_path, load_offloaded, model_type):
    folder = save_model(tmp_path, model_type, **FAMILIES[model_type])
    tables = ("per_layer_table",) if model_type == "gemma4_text" else ("embed_tokens",)
    assert_offloading_changes_nothing(folder, load_offloaded, tables)


@pytest.mark.parametrize(
    ("model_type", "format_name"),
    [
        ("gpt_oss", "mxfp4"),
        pytest.param("mixtral", "gptq-act-order", marks=pytest.mark.slow),
        pytest.param("qwen3_next", "fp8-blocks", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe_text", "modelopt-mixed", marks=pytest.mark.slow),
    ],
)
def test_quantized_experts(tmp_path, tiny_folder, load_offloaded, model_type, format_name):
    folder, _ = quantized_folders(tmp_path, tiny_folder, model_type, format_name)
    assert_offloading_changes_nothing(folder, load_offloaded)


def test_gguf_layers_of_different_types_share_the_slots():
    def stack(kind):
        matrix = GgmlMatrix.empty(GgmlPacking.of(kind, Span(0, 256)), 3, 5, CPU)
        for words in matrix.planes:
            words.random_()
        return matrix

    layers = [ExpertWeights(stack("Q4_K"), stack(kind), 3) for kind in ("Q6_K", "IQ2_XXS")]
    cache = ExpertCache([HostExperts.copy_of(layer, CPU) for layer in layers], 3, CPU, ReferenceOffloadOps())
    for index in (0, 1, 0):
        cached = cache.weights(index)
        slots = cached.cache.fetch(torch.tensor([[2, 0]]))
        assert cached.down.grid is layers[index].down.grid
        for ours, whole in zip(cached[:2], layers[index][:2], strict=True):
            torch.testing.assert_close(ours[slots[[2, 0]]].planes, whole[torch.tensor([2, 0])].planes)


def test_a_shard_with_some_of_the_experts(tmp_path, load_offloaded):
    folder = save_model(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"])
    spec = load(folder)[0].spec
    shard = replace(spec.full_shard, splits=((spec.layers[0].ffn.axes[0], Span(4, 9)),))
    assert_offloading_changes_nothing(folder, load_offloaded, shard=shard)


@pytest.mark.parametrize("quantized", [None, "Q4_K_M"])
def test_a_table_is_read_in_chunks(tmp_path, monkeypatch, load_offloaded, quantized):
    monkeypatch.setattr("backends.layers.weights._TABLE_CHUNK_ELEMENTS", 300 * 256)
    shape = read_shape("tiny") | {"hidden_size": 256, "intermediate_size": 256, "tie_word_embeddings": False}
    folder = make_random_model(shape, tmp_path / "model", layers=1, quantized=quantized)
    folder, token_ids = next(folder.glob("*.gguf"), folder), torch.tensor([0, 299, 300, 1023, 300])
    model = load_offloaded(folder, Offload(tables=("embed_tokens",)))
    assert isinstance(model.weights.embed_tokens.table, HostTable)
    assert model.embed(token_ids).equal(load(folder)[0].embed(token_ids))


class TestTheCache:
    LAYERS, EXPERTS, TOP_K, EXPERT_BYTES = 4, 12, 3, 3 * 48 * 96 * 4

    @pytest.fixture
    def with_slots(self, tmp_path, load_offloaded):
        sizes = {"num_hidden_layers": self.LAYERS, "hidden_size": 96}
        folder = save_model(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"] | sizes)
        return lambda slots: load_offloaded(folder, Offload(tuple(range(self.LAYERS)), slots))

    def test_it_counts_each_expert_once_for_a_step(self, with_slots):
        model = with_slots(self.LAYERS * self.EXPERTS)
        answers(model, [[5]], count=1)
        needed = self.LAYERS * self.TOP_K
        assert model.weights.expert_cache.totals == [0, needed, needed * self.EXPERT_BYTES]
        answers(model, [[5]], count=1)
        assert model.weights.expert_cache.totals == [needed, needed, needed * self.EXPERT_BYTES]

    def test_only_the_first_warm_up_is_forgotten(self, with_slots):
        model = with_slots(self.LAYERS * self.EXPERTS)
        for expected_hits in (0, self.LAYERS * self.TOP_K):
            answers(model, [[5]], count=1)
            model.weights.expert_cache.finish_warm_up()
            assert model.weights.expert_cache.totals == [expected_hits, 0, 0]

    @pytest.mark.parametrize("slots", [EXPERTS, 2 * EXPERTS])
    def test_a_large_chunk_reads_each_expert_at_most_once(self, with_slots, slots):
        model = with_slots(slots)
        answers(model, [PROMPTS[2][:80]], count=1)
        hits, misses, _ = model.weights.expert_cache.totals
        assert hits == 0 and 2 * self.EXPERTS < misses <= (self.LAYERS - 1) * self.EXPERTS + self.TOP_K

    def test_a_long_prompt_does_not_flush_the_most_used_experts(self, with_slots):
        model = with_slots(2 * self.EXPERTS + self.LAYERS * self.TOP_K)
        for _ in range(3):
            answers(model, [[5]], count=1)
        answers(model, [PROMPTS[2]], count=1)
        misses = model.weights.expert_cache.totals[1]
        answers(model, [[5]], count=1)
        assert model.weights.expert_cache.totals[1] == misses
