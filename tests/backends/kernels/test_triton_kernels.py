"""Each Triton kernel against its float32 reference, on the GPU or else in Triton's interpreter."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from backends.kernels.interface import AttentionParams, KVCache, Norm, RopeTable
from backends.kernels.reference import ReferenceKernels, dequantize_kv
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.kernel_cases import attention_case

ON_GPU = torch.cuda.is_available()
DTYPES = [torch.bfloat16, torch.float16, torch.float32] if ON_GPU else [torch.float16]
TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}
HEAD_SHAPES = [(32, 8, 128), (5, 5, 64), (3, 1, 80)] if ON_GPU else [(4, 2, 32), (3, 1, 20)]
# Those of Qwen3.5, Gemma 4 and gpt-oss. The interpreter gets fewer heads.
WIDE_SHAPES = [(24, 4, 256), (16, 2, 512)] if ON_GPU else [(2, 1, 256), (1, 1, 512)]
SINK_SHAPE = (16, 2, 64) if ON_GPU else (4, 2, 32)
LONG = 3000 if ON_GPU else 200
SEQUENCES = {
    "one decode": [(1, LONG)],
    "decodes with padding": [(1, 1), (1, 16), (1, 17), (1, 130), (1, 0), (1, 0)] * (20 if ON_GPU else 1),
    "short decodes": [(1, 1), (1, 0), (1, 30)],
    "prompt": [(LONG, LONG)],
    "mixed": [(1, 70), (2, 2), (130, 163), (5, 69)],
    "late chunks": [(1, 300), (1, 0), (40, 311), (2, 130)],
    "drafts": [(1, 126, 4), (1, 9), (1, 1, 2), (1, 60, 40), (1, 0)],
    "shared prefixes": [
        (1, 300, 0, "a"), (1, 40), (1, 273, 2, "b"), (1, 290, 35, "a"), (1, 330, 0, "b"),
        (1, 0), (3, 280, 0, "a"),
    ],
    "short chunks of long prompts": [(1, 20), (3, 1100), (2, 2), (9, 70)],
}  # fmt: skip
# Multiprocessors and shared memory. Only the launches of attention depend on them.
GPUS = {"large": (132, 227 * 1024), "small": (1, 99 * 1024)}
SLOT_MAPPING = [47, -1, 0, 16, 21]
REFERENCE = ReferenceKernels()


def test_in_the_interpreter():
    run_interpreted(f"{__file__}::TestKernels")


test_in_the_interpreter.__test__ = not ON_GPU


def assert_close(result, expected):
    errors = (result.float() - expected).flatten(1).norm(dim=1)
    assert (errors <= TOLERANCES[result.dtype] * expected.flatten(1).norm(dim=1)).all(), errors.max()


def assert_attention_matches(kernels, case, params):
    queries, cache, batch = case
    float_cache = cache
    if cache.format == "FP16":
        float_cache = KVCache("FP16", cache.keys.float(), cache.values.float())
    expected = REFERENCE.paged_attention(queries.float(), float_cache, batch, params)
    assert_close(kernels.paged_attention(queries, cache, batch, params), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
class TestKernels:
    __test__ = ON_GPU or INTERPRETED

    @pytest.fixture
    def kernels(self, request):
        from backends.kernels.triton.launch import TritonKernels

        torch.manual_seed(0)
        num_sms, shared_memory_bytes = GPUS[getattr(request, "param", "large")]
        if ON_GPU:
            gpu = torch.cuda.get_device_properties(0)
            shared_memory_bytes = min(shared_memory_bytes, gpu.shared_memory_per_block_optin)
            return TritonKernels(num_sms, shared_memory_bytes, gpu.major >= 9)
        return TritonKernels(min(num_sms, 3), shared_memory_bytes)

    @pytest.mark.parametrize(
        ("width", "adds", "centered"), [(576, False, True), (576, True, False), (4096, True, False)]
    )
    def test_add_and_norm(self, kernels, device, dtype, width, adds, centered):
        hidden, update = (1 + 3 * torch.randn(2, 5, width)).to(device, dtype)
        norm, expected_hidden = (
            Norm(torch.randn(width, device=device), 1e-5, centered),
            hidden.to(torch.float32, copy=True),
        )
        expected = REFERENCE.add_and_norm(expected_hidden, update.float() if adds else None, norm)
        assert_close(kernels.add_and_norm(hidden, update if adds else None, norm), expected)
        assert_close(hidden, expected_hidden)

    @pytest.mark.parametrize(
        ("channels", "activation"),
        [(1537, "gelu_tanh"), (14336, "silu"), (2880, "clamped_swiglu"), (1856, "relu2")],
    )
    def test_act_and_mul(self, kernels, device, dtype, channels, activation):
        gate_up = (5 * torch.randn(3, 2 * channels)).to(device, dtype)
        assert_close(
            kernels.act_and_mul(gate_up, activation), REFERENCE.act_and_mul(gate_up.float(), activation)
        )

    @pytest.mark.parametrize(
        ("num_gates", "function"), [(1300, "sigmoid"), (1300, "softplus"), (13, "softplus")]
    )
    def test_gate_output(self, kernels, device, dtype, num_gates, function):
        values = torch.randn(3, 1300).to(device, dtype)
        gates = (3 * torch.randn(3, 3, num_gates)).to(device, dtype)[:, 2]
        expected = REFERENCE.gate_output(values.to(torch.float32, copy=True), gates.float(), function)
        assert kernels.gate_output(values, gates, function) is values
        assert_close(values, expected)

    @pytest.mark.parametrize(
        ("shape", "form"),
        [
            *product(HEAD_SHAPES, ["plain", "interleaved and centered", "partial and normed"]),
            (HEAD_SHAPES[0], "plain, with scaled queries"),
            (WIDE_SHAPES[0], "normed, and a quarter rotated"),
            (WIDE_SHAPES[1], "normed values"),
            ((5, 0, 512), "normed values, with scaled queries"),
        ],
        ids=str,
    )
    def test_rope_and_cache(self, kernels, device, dtype, shape, form):
        """An output gate follows the values in the projection, and must stay as it is."""
        heads, kv_heads, head_dim = shape
        qkv = (1 + torch.randn(5, 2 * heads + 2 * kv_heads, head_dim)).to(device, dtype)
        pairs = head_dim // 8 if "quarter" in form else head_dim // 2 - 4 * ("partial" in form)
        angles = 7 * torch.rand(5, head_dim // 2, device=device)
        angles[:, pairs:] = 0
        scales = 1 + torch.rand(5, device=device) if "scaled" in form else None
        rope = RopeTable(
            torch.cat([angles.cos(), angles.sin()], dim=1), 2 * pairs, "interleaved" in form, scales
        )
        weight = torch.randn(heads + kv_heads, head_dim, device=device)
        norm = None if "plain" in form else Norm(weight, 1e-5, "centered" in form, "values" in form)
        slot_mapping = torch.tensor(SLOT_MAPPING, dtype=torch.int32, device=device)
        cache = torch.zeros(2, 3, kv_heads, 16, head_dim, dtype=dtype, device=device)
        expected, expected_cache = (
            qkv.to(torch.float32, copy=True),
            torch.zeros_like(cache, dtype=torch.float32),
        )
        for implementation, projected, halves in (
            (REFERENCE, expected, expected_cache),
            (kernels, qkv, cache),
        ):
            kv_cache = KVCache("FP16", *halves) if kv_heads else None
            implementation.rope_and_cache(projected[:, :-heads], norm, rope, slot_mapping, kv_cache)
        assert_close(qkv.flatten(0, 1), expected.flatten(0, 1))
        assert_close(cache.flatten(0, 3), expected_cache.flatten(0, 3))

    @pytest.mark.parametrize(
        ("heads", "kv_heads", "head_dim"), [*HEAD_SHAPES[::2], (20, 20, 32), (5, 5, 512)]
    )
    @pytest.mark.parametrize("mode", ["FP8", "Q8", "Q4"])
    def test_quantize_and_cache(self, kernels, device, dtype, heads, kv_heads, head_dim, mode):
        qkv = torch.randn(5, 2 * heads + 2 * kv_heads, head_dim).to(device, dtype)[:, :-heads]
        qkv[0, -1] = 0
        slot_mapping, results = torch.tensor(SLOT_MAPPING, dtype=torch.int32, device=device), []
        for implementation in (kernels, REFERENCE):
            width = head_dim // 2 if mode == "Q4" else head_dim
            codes = torch.zeros(2, 3, kv_heads, 16, width, dtype=torch.uint8, device=device)
            scales = torch.zeros(codes.shape[:-1], device=device)
            implementation.quantize_and_cache(qkv, slot_mapping, KVCache(mode, *codes, *scales))
            results.append(dequantize_kv(codes, scales, mode)[:, [2, 0, 1, 1], :, [15, 0, 0, 5]])
            assert scales.count_nonzero() <= 4 * 2 * kv_heads
        exact = qkv[[0, 2, 3, 4], heads:].float().view(results[0].shape)
        # A value on the border between two codes may go either way, which changes the error by nothing.
        ours, theirs = ((result - exact).norm() for result in results)
        assert abs(ours - theirs) < 0.02 * theirs and theirs < 0.12 * exact.norm()

    @pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), HEAD_SHAPES)
    @pytest.mark.parametrize(
        ("case", "mode", "window", "cap"),
        [
            *((case, "FP16", 0, 0.0) for case in ("one decode", "decodes with padding", "prompt", "mixed")),
            *(("mixed", mode, 0, 0.0) for mode in ("FP8", "Q8", "Q4")),
            *((case, "FP16", 70, 5.0) for case in ("one decode", "prompt")),
            ("mixed", "Q4", 3, 0.0),
            ("late chunks", "FP16", 70, 5.0),
        ],
    )
    @pytest.mark.parametrize("kernels", GPUS, indirect=True)
    def test_paged_attention(
        self, kernels, device, dtype, heads, kv_heads, head_dim, case, mode, window, cap
    ):
        inputs = attention_case(SEQUENCES[case], heads, kv_heads, head_dim, dtype, device, mode, window)
        assert_attention_matches(kernels, inputs, AttentionParams(0.9 * head_dim**-0.5, window, cap))

    @pytest.mark.parametrize("shape", WIDE_SHAPES, ids=str)
    @pytest.mark.parametrize(
        ("kernels", "mode", "window"),
        [("large", "FP16", 0), ("large", "FP16", 100), ("large", "Q4", 0), ("small", "FP16", 0)],
        indirect=["kernels"],
    )
    def test_attention_with_wide_heads(self, kernels, device, dtype, shape, mode, window):
        sequences = [(1, LONG), (200, LONG) if ON_GPU else (40, 150)]
        inputs = attention_case(sequences, *shape, dtype, device, mode, window)
        assert_attention_matches(kernels, inputs, AttentionParams(shape[2] ** -0.5, window))

    @pytest.mark.parametrize(
        ("case", "window", "first_position"),
        [
            ("one decode", 0, 0),
            ("mixed", 0, 0),
            ("late chunks", 128, 0),
            ("short decodes", 0, 1),
            ("short decodes", 20, 16),
        ],
    )
    def test_attention_with_sinks_or_a_first_position(
        self, kernels, device, dtype, case, window, first_position
    ):
        """A query that sees no key gets zeros."""
        sinks = None if first_position else torch.linspace(-3, 9, SINK_SHAPE[0], device=device)
        inputs = attention_case(SEQUENCES[case], *SINK_SHAPE, dtype, device, "FP16", window, first_position)
        params = AttentionParams(0.15, window, 0.0, sinks, first_position)
        for num_sms in (1, 12):  # without and with split contexts
            assert_attention_matches(replace(kernels, num_sms=num_sms), inputs, params)

    @pytest.mark.parametrize(
        ("case", "mode", "window", "first_position", "num_sms"),
        [
            ("drafts", "FP16", 0, 0, 132),
            ("drafts", "FP16", 20, 0, 1),
            ("shared prefixes", "FP16", 0, 0, 12),
            ("shared prefixes", "FP16", 0, 0, 132),
            ("shared prefixes", "Q8", 0, 0, 1),
            ("shared prefixes", "FP16", 70, 0, 12),
            ("drafts", "FP16", 0, 1, 12),
            ("short chunks of long prompts", "FP16", 0, 0, 40),
            ("short chunks of long prompts", "Q8", 1050, 0, 40),
        ],
    )
    def test_attention_over_shared_or_split_keys(
        self, kernels, device, dtype, case, mode, window, first_position, num_sms
    ):
        """The groups are larger than a tile, and a sink must count once however the keys are divided.

        With few SMs, the shared keys have a launch of their own.
        """
        shape = (24, 4, 128) if ON_GPU else (3, 1, 32)
        inputs = attention_case(SEQUENCES[case], *shape, dtype, device, mode, window, first_position)
        sinks = None if first_position else torch.linspace(-3, 9, shape[0], device=device)
        params = AttentionParams(0.15, window, 0.0, sinks, first_position)
        assert_attention_matches(replace(kernels, num_sms=num_sms), inputs, params)

    @pytest.mark.parametrize(("mode", "window", "num_sms"), [("FP16", 0, 40), ("Q8", 24, 1)])
    def test_attention_both_ways_inside_images(self, kernels, device, dtype, mode, window, num_sms):
        """Images are longer than a tile and than the window, and lie at a chunk's start, middle and end."""
        shape = (16, 8, 256) if ON_GPU else (2, 1, 32)
        inputs = attention_case([(1, 70), (130, 1163), (9, 9)], *shape, dtype, device, mode, window)
        lookahead = torch.zeros(140, dtype=torch.int32, device=device)
        for start, stop in ((1, 6), (30, 110), (133, 140)):
            lookahead[start:stop] = torch.arange(stop - start).flip(0)
        params = AttentionParams(0.15, window, lookahead=lookahead)
        assert_attention_matches(replace(kernels, num_sms=num_sms), inputs, params)

    @pytest.mark.skipif(not ON_GPU, reason="Gluon has no interpreter")
    @pytest.mark.parametrize("head_dim", [64, 128, 256])
    @pytest.mark.parametrize(("window", "cap"), [(0, 0.0), (5, 0.0), (300, 5.0)])
    def test_prefills_that_end_anywhere_in_a_block(self, kernels, device, dtype, head_dim, window, cap):
        """TMA loads whole blocks, and what follows a context in the cache is NaN."""
        sequences = [(1, 70), (LONG + 57, LONG + 130), *((2 + end, 240 + end) for end in range(18))]
        inputs = attention_case(sequences, 6, 2, head_dim, dtype, device, "FP16", window)
        assert_attention_matches(kernels, inputs, AttentionParams(0.1, window, cap))

    @pytest.mark.parametrize("width", [128256, 1000] if ON_GPU else [9000, 30])
    def test_sample(self, kernels, device, dtype, width):
        filters = [(1, width, 1, 0), (0.8, width, 0.9, 0), (2, 20, 0.7, 0), (1, 5, 1, 0), (1, width, 1, 0.1)]
        filters += [(0, width, 1, 0), (1, width, 0, 0), (1e30, 3, 1, 0)]
        uniforms = [0.0, 1 - 2**-24, *torch.rand(30 if ON_GPU else 2).tolist()]
        params = torch.tensor([(*row, uniform) for row in filters for uniform in uniforms], device=device)
        logits = (4 * torch.randn(len(params), width) - 8).to(device, dtype)
        logits[:, [0, -1]] = -torch.inf
        greedy_ids = logits.argmax(1)
        tokens = kernels.sample(logits, greedy_ids, params)

        def reference_token(nudge):
            nudged = params.clone()
            nudged[:, 0].clamp_(max=1e3)  # far above, the reference's weights tie although the logits do not
            nudged[:, 4] = (nudged[:, 4] + nudge).clamp(0, 1 - 2**-24)
            return REFERENCE.sample(logits, greedy_ids, nudged)

        # The two round their sums differently, and the reference drops weights below 2**-40.
        inner = (params[:, 4] > 0) & (params[:, 4] < 1 - 1e-6) | (params[:, 1] < width)
        assert ((reference_token(-1e-4) <= tokens) & (tokens <= reference_token(1e-4)))[
            inner
        ].float().mean() > 0.98
        assert logits.gather(1, tokens[:, None]).isfinite().all()
