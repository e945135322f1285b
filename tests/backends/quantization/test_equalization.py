from pydoc_data.topics import topics

import pytest
from transformers import AutoTokenizer

from backends.quantization import quantize
from backends.quantization.loader import MatrixLoader
from scripts.perplexity import perplexity, reference_logprobs
from tests.support.engine import load, scored
from tests.support.families import FAMILIES, save_model
from tests.support.oracle import Oracle


@pytest.mark.parametrize("model_type", FAMILIES)
def test_equalization_alone_does_not_change_the_logprobs(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(
        MatrixLoader, "_packed", lambda loader, linear, _, prefix: loader._dense(linear, prefix)
    )
    monkeypatch.setattr(quantize, "_STRENGTH", 10)
    folder = save_model(tmp_path, model_type, **FAMILIES[model_type])
    tokens, logprobs = scored(load(folder, quantization="int4")[0], list(range(50)), 1)
    assert logprobs == pytest.approx(Oracle(folder).chosen_logprobs(tokens), abs=1e-3)


@pytest.mark.slow
def test_perplexity_of_a_real_model(smol_folder):
    tokenizer = AutoTokenizer.from_pretrained(smol_folder)
    windows = [tokenizer.encode(topics[name][:4000])[:390] for name in ("execmodel", "types", "import")]

    def ours(**settings):
        model, _ = load(smol_folder, **settings)
        return perplexity([value for window in windows for value in scored(model, window, 1)[1][:-1]])

    unquantized = ours()
    assert ours(quantization="int8", cache_mode="Q8") < 1.02 * unquantized
    assert ours(quantization="fp8", cache_mode="FP8") < 1.02 * unquantized
    assert ours(quantization="int4") < perplexity(reference_logprobs(smol_folder, "int4 weights", windows))
    assert ours(cache_mode="Q4") < perplexity(reference_logprobs(smol_folder, "Q4 cache", windows))
