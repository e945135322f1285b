"""How a draft model is found and checked, and which settings apply to it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from daemon.config.load import load_config
from daemon.reconciler.desired_state import DesiredState
from daemon.reconciler.resolve import read_model_files, resolve_model
from loaders.errors import ModelFolderError
from loaders.models.quantization_config import quantized_on_load, weight_kinds
from loaders.models.weight_format import WeightFormat
from loaders.settings.model import ModelSettings
from loaders.settings.overrides import apply_overrides
from loaders.sources.model_source import open_source
from loaders.tokenization.draft_vocabulary import check_same_vocabulary
from loaders.tokenization.model_text import load_model_text
from tests.support.planning import EXAMPLES

SHAPES = EXAMPLES / "shapes"


def resolved(draft, **settings):
    drafting = {"draft_model_dir": SHAPES, "draft_model_name": "Llama-2-7b-chat-hf"} | draft
    settings = ModelSettings(model_dir=SHAPES, model_name="Llama-2-13b-hf", draft_model=drafting, **settings)
    return resolve_model(settings, "config")


def overridden(draft, **settings):
    model = resolved(draft, **settings)
    return apply_overrides(model.spec, model.settings)


def test_a_draft_is_found_by_name_or_path_and_only_if_it_is_used():
    by_path = {"draft_model_dir": "elsewhere", "draft_model_name": str(SHAPES / "Llama-2-7b-chat-hf")}
    assert resolved({}).spec.draft.num_layers == 32
    assert resolved(by_path).spec == resolved({}).spec
    assert resolved({"draft_mode": "ngram", "draft_model_name": "absent"}).spec.draft is None
    with pytest.raises(ModelFolderError, match=r"draft_model_dir .* holds: .* Set draft_model_name to"):
        resolved({"draft_model_name": "absent"})


@pytest.mark.parametrize(("name", "has_head"), [("Qwen3.8-27B", True), ("Llama-3.1-8B", False)])
def test_mtp_takes_the_models_head_or_warns_that_there_is_none(name, has_head):
    settings = ModelSettings(model_dir=SHAPES, model_name=name, draft_model={"draft_mode": "MTP"})
    model = resolve_model(settings, "config")
    assert (model.spec.mtp is not None) == has_head
    assert ["has no MTP head" in warning for warning in model.warnings] == ([] if has_head else [True])
    assert resolve_model(ModelSettings(model_dir=SHAPES, model_name=name), "config").spec.mtp is None


def test_the_models_settings_do_not_reach_the_draft():
    target, _ = overridden({}, quantization="int4", cache_mode="Q4", rope_scale=2, rope_alpha=3)
    assert weight_kinds(target) == {"int4"}
    assert target.draft == resolved({}).spec.draft


def test_the_drafts_settings_do_not_reach_the_model():
    target, notes = overridden({"draft_cache_mode": "Q6", "draft_rope_scale": 2, "draft_rope_alpha": 3})
    assert (target.draft.cache_format, target.draft.rope.position_divisor, target.draft.rope.alpha) == (
        "Q8",
        2,
        3,
    )
    assert (target.cache_format, target.rope) == ("FP16", resolved({}).spec.rope)
    assert "For the draft: draft_cache_mode Q6 is rounded up to Q8." in notes


def test_a_quantized_draft_keeps_its_format_and_is_rope_scaled_to_max_seq_len():
    model, stored = resolved({}, max_seq_len=8192), WeightFormat("int4", 128, "awq", has_zeros=True)
    draft = quantized_on_load(model.spec.draft, stored)
    target, _ = apply_overrides(structs.replace(model.spec, draft=draft), model.settings)
    assert (weight_kinds(target), target.draft.layers) == (set(), draft.layers)
    assert target.draft.rope.alpha == target.rope.alpha > 2


def test_a_drafts_files_are_checked_before_a_load(tiny_folder, tmp_path):
    draft = shutil.copytree(tiny_folder, tmp_path / "draft")
    config = {"model": {"model_name": str(tiny_folder)}, "draft_model": {"draft_model_name": str(draft)}}
    (tmp_path / "config.yml").write_text(json.dumps(config))
    desired = DesiredState.at_start(load_config(tmp_path / "config.yml"))

    def read_files():
        return read_model_files(resolve_model(desired.models["tiny"], "everything"), desired)

    files = read_files()
    assert {Path(tensor.values.path).parent for tensor in files.draft_checkpoint.values()} == {draft}

    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    (draft / "generation_config.json").write_text("only its tokenizer counts")
    with pytest.raises(ModelFolderError, match="is 'b' in the draft and 'a' in the model"):
        read_files()


def test_only_ordinary_tokens_must_agree(tiny_folder):
    tokenizer = load_model_text(open_source(tiny_folder), ModelSettings(), tiny_folder).tokenizer
    pieces, special_id = list(tokenizer.pieces), min(tokenizer.special_ids)

    def check(target, draft):
        check_same_vocabulary(
            replace(tokenizer, pieces=target), replace(tokenizer, pieces=draft), Path("draft")
        )

    check(pieces, [*pieces, b"added", *[b""] * 5000])
    check([*pieces, b"<think>"], [*pieces, b"[control_8]"])
    check(pieces, [*pieces[:special_id], b"another", *pieces[special_id + 1 :]])
    with pytest.raises(ModelFolderError, match=r"token 200 is 'another' in the draft.*draft_mode: ngram"):
        check(pieces, [*pieces[:200], b"another", *pieces[201:]])
    with pytest.raises(ModelFolderError, match="ordinary tokens"):
        check([*pieces, *[b"more"] * 5000], pieces)
