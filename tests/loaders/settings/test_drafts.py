import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from daemon.config.load import load_config
from daemon.reconciler.desired_state import DesiredState
from daemon.reconciler.legacy import read_files, read_outline
from loaders.errors import ModelFolderError
from loaders.models.weight_format import WeightFormat
from loaders.settings.model import ModelSettings
from loaders.settings.overrides import apply_overrides
from loaders.tokenization.draft_vocabulary import check_same_vocabulary
from loaders.tokenization.model_text import load_model_text
from tests.support.planning import EXAMPLES

SHAPES = EXAMPLES / "shapes"


def outline(draft, **settings):
    drafting = {"draft_model_dir": SHAPES, "draft_model_name": "Llama-2-7b-chat-hf"} | draft
    settings = ModelSettings(model_dir=SHAPES, model_name="Llama-2-13b-hf", draft_model=drafting, **settings)
    return read_outline(settings, "config")


def configured(draft, **settings):
    read = outline(draft, **settings)
    return apply_overrides(read.spec, read.settings)


def test_a_draft_is_found_by_name_or_path_and_only_if_it_is_used():
    by_path = {"draft_model_dir": "elsewhere", "draft_model_name": str(SHAPES / "Llama-2-7b-chat-hf")}
    assert outline({}).spec.draft.num_layers == 32
    assert outline(by_path).spec == outline({}).spec
    assert outline({"draft_mode": "ngram", "draft_model_name": "absent"}).spec.draft is None
    with pytest.raises(ModelFolderError, match=r"draft_model_dir .* holds: .* Set draft_model_name to"):
        outline({"draft_model_name": "absent"})


def test_the_models_settings_do_not_reach_the_draft():
    main, _ = configured({}, quantization="int4", cache_mode="Q4", rope_scale=2, rope_alpha=3)
    assert main.weight_format.kind == "int4"
    assert main.draft == outline({}).spec.draft


def test_the_drafts_settings_do_not_reach_the_model():
    main, notes = configured({"draft_cache_mode": "Q6", "draft_rope_scale": 2, "draft_rope_alpha": 3})
    assert (main.draft.cache_format, main.draft.rope.position_divisor, main.draft.rope.alpha) == ("Q8", 2, 3)
    assert (main.cache_format, main.rope) == ("FP16", outline({}).spec.rope)
    assert "For the draft: draft_cache_mode Q6 is rounded up to Q8." in notes


def test_a_quantized_draft_stays_so_and_is_stretched_to_max_seq_len():
    read, stored = outline({}, max_seq_len=8192), WeightFormat("int4", 128, "awq", has_zeros=True)
    draft = structs.replace(read.spec.draft, weight_format=stored)
    main, _ = apply_overrides(structs.replace(read.spec, draft=draft), read.settings)
    assert (main.weight_format, main.draft.weight_format) == (None, stored)
    assert main.draft.rope.alpha == main.rope.alpha > 2


def test_a_drafts_files_are_checked_before_a_load(tiny_folder, tmp_path):
    draft = shutil.copytree(tiny_folder, tmp_path / "draft")
    config = {"model": {"model_name": str(tiny_folder)}, "draft_model": {"draft_model_name": str(draft)}}
    (tmp_path / "config.yml").write_text(json.dumps(config))
    wishes = DesiredState.at_start(load_config(tmp_path / "config.yml"))
    files = read_files(wishes, "tiny", None)
    assert {Path(tensor.values.path).parent for tensor in files.draft_checkpoint.values()} == {draft}

    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    (draft / "generation_config.json").write_text("only its tokenizer counts")
    with pytest.raises(ModelFolderError, match="is 'b' in the draft and 'a' in the model"):
        read_files(wishes, "tiny", None)


def test_only_ordinary_tokens_must_agree(tiny_folder):
    own = load_model_text(tiny_folder, ModelSettings(), tiny_folder).tokenizer
    pieces, special_id = list(own.pieces), min(own.special_ids)

    def check(main, draft):
        check_same_vocabulary(replace(own, pieces=main), replace(own, pieces=draft), Path("draft"))

    check(pieces, [*pieces, b"added", *[b""] * 5000])
    check([*pieces, b"<think>"], [*pieces, b"[control_8]"])
    check(pieces, [*pieces[:special_id], b"another", *pieces[special_id + 1 :]])
    with pytest.raises(ModelFolderError, match=r"token 200 is 'another' in the draft.*draft_mode: ngram"):
        check(pieces, [*pieces[:200], b"another", *pieces[201:]])
    with pytest.raises(ModelFolderError, match="ordinary tokens"):
        check([*pieces, *[b"more"] * 5000], pieces)
