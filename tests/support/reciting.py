"""A tiny model that recites scripted replies, so that real clients can hold a conversation with a daemon.

A script is a list of replies. A user message that contains `cue(name)` starts the script of that name, and
each later turn of the assistant takes the next reply. The last reply repeats once the script has run out.
With no cue, the first script runs.

The chat template chooses the reply: it opens each of the assistant's turns with a token that names one. Each
piece of a reply is a token of its own with one successor, so the model need not attend to anything.

Where a grammar dictates text, as in a strict tool's call, it allows only ordinary tokens. The model then
loses its place, and ends its reply as soon as it may. A reply marked `OneToken` passes such text in one step.
"""

import json
import string
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from pathlib import Path

import numpy
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MAX_SEQ_LEN = 65536
_END = "<|im_end|>"
_HIDDEN_SIZE, _HEAD_DIM, _MIN_PIECE_BYTES = 64, 16, 4

# Like Qwen's, it has Hermes calls and <think> tags, and refuses any system message but the first message.
_TEMPLATE = r"""
{%- set state = namespace(replies=SCRIPTS[0].replies, turn=0) %}
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- if system or tools %}
    {{- '<|im_start|>system\n' + system }}
    {%- if tools %}
        {{- '\n\n<tools>\n' }}
        {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
        {{- '</tools>' }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
    {%- if m.role == 'system' %}
        {%- if not loop.first %}{{ raise_exception('System message must be at the beginning.') }}{% endif %}
    {%- elif m.role == 'user' %}
        {%- for script in SCRIPTS if script.cue in m.content %}
            {%- set state.replies = script.replies %}
            {%- set state.turn = 0 %}
        {%- endfor %}
        {{- '<|im_start|>user\n' + m.content + '<|im_end|>\n' }}
    {%- elif m.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response><|im_end|>\n' }}
    {%- elif m.role == 'assistant' %}
        {{- '<|im_start|>assistant\n' + state.replies[:state.turn + 1][-1] }}
        {%- set state.turn = state.turn + 1 %}
        {%- if m.reasoning_content %}
            {{- '<think>\n' + m.reasoning_content | trim + '\n</think>\n\n' }}
        {%- endif %}
        {{- m.content }}
        {%- for call in m.tool_calls or [] %}
            {{- '\n' if m.content or not loop.first }}
            {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- else %}
        {{- raise_exception('Unexpected message role.') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' + state.replies[:state.turn + 1][-1] }}
{%- endif %}"""


class OneToken(str):
    """A reply that is recited as a single token."""


def cue(script: str) -> str:
    return f"(recite {script})"


def reply(text: str = "", *calls: tuple[str, Mapping[str, object]], reasoning: str = "") -> str:
    """Writes a reply as the template would. Each call is a tool's name and its arguments."""
    bodies = (json.dumps({"name": name, "arguments": given}, ensure_ascii=False) for name, given in calls)
    parts = [text, *(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)]
    return (f"<think>\n{reasoning}\n</think>\n\n" if reasoning else "") + "\n".join(filter(None, parts))


def reciting_config(
    folder: Path, scripts: Mapping[str, Sequence[str]], **settings: object
) -> dict[str, object]:
    """Writes the model into `folder`, and returns a daemon's config that serves it as `reciter`."""
    model = {
        "model_name": make_reciting_model(folder / "reciter", scripts),
        "dtype": "float32",
        "max_seq_len": MAX_SEQ_LEN,
        "cache_size": 2 * MAX_SEQ_LEN,
        "reasoning": True,
    }
    return {"model": model | settings, "hardware": {"virtual_gpus": [{"device": "cpu", "memory_gib": 2}]}}


def make_reciting_model(folder: Path, scripts: Mapping[str, Sequence[str]]) -> Path:
    """A prompt takes about a token for two bytes of prose. The same reply may be used several times."""
    replies = dict.fromkeys(text for script in scripts.values() for text in script)
    openers = {text: f"<|reply_{index}|>" for index, text in enumerate(replies)}
    specials = [_END, "<|im_start|>", *openers.values()]
    merges = list(product("Ġ" + string.ascii_lowercase, string.ascii_lowercase))  # Ġ is a space.
    plain = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {token: token_id for token_id, token in enumerate([*specials, *plain])}
    chains = [
        [vocabulary[opener], *_add_pieces(text, vocabulary), vocabulary[_END]]
        for text, opener in openers.items()
    ]
    successors = numpy.full(len(vocabulary), chains[0][1])
    for chain in chains:
        for token_id, successor in pairwise(chain):
            successors[token_id] = successor

    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder, successors, [vocabulary[token] for token in (_END, '"', "}")])
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))
    listed = [
        {"cue": cue(name), "replies": [openers[text] for text in script]} for name, script in scripts.items()
    ]
    (folder / "chat_template.jinja").write_text(f"{{%- set SCRIPTS = {json.dumps(listed)} %}}{_TEMPLATE}")
    return folder


def _add_pieces(text: str, vocabulary: dict[str, int]) -> list[int]:
    """Cuts the text into pieces that are not yet tokens, and adds them. No merge leads to them."""
    [(spelled, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    pieces, min_bytes = [""], len(spelled) if isinstance(text, OneToken) else _MIN_PIECE_BYTES
    for character in spelled:
        last = pieces[-1]
        if len(last) >= min_bytes and last not in vocabulary and last not in pieces[:-1]:
            pieces.append("")
        pieces[-1] += character
    while pieces[-1] in vocabulary or pieces[-1] in pieces[:-1]:
        assert len(pieces) > 1, f"the reply {text!r} is too short to tell from the other tokens"
        pieces[-2:] = ["".join(pieces[-2:])]
    return [vocabulary.setdefault(piece, len(vocabulary)) for piece in pieces]


def _write_weights(folder: Path, successors: numpy.ndarray, fallback_ids: list[int]) -> None:
    """The one layer adds nothing, and a token's embedding is its successor's row of the lm_head.

    The rows are random signs. The successor's logit is about 250, and any other's has a deviation of 32.
    Channel 0 is constant, and gives the fallbacks logits in between. Channel 1 is the end token's whole row.
    """
    rows = numpy.random.default_rng(0).choice(numpy.float32([-1, 1]), (len(successors), _HIDDEN_SIZE))
    rows[:, :2] = rows[fallback_ids] = 0
    rows[fallback_ids[0], 1] = 8
    embeddings, lm_head = rows[successors], 4 * rows
    embeddings[:, 0], lm_head[fallback_ids, 0] = 1, [200, 185, 170]
    weights = {"model.embed_tokens": embeddings, "lm_head": lm_head}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{name}"] = numpy.ones(_HIDDEN_SIZE, numpy.float32)
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"):
        weights[f"model.layers.0.{name}_proj"] = numpy.zeros((_HEAD_DIM, _HIDDEN_SIZE), numpy.float32)
    for name in ("self_attn.o", "mlp.down"):
        weights[f"model.layers.0.{name}_proj"] = numpy.zeros((_HIDDEN_SIZE, _HEAD_DIM), numpy.float32)
    save_file({f"{name}.weight": weight for name, weight in weights.items()}, folder / "model.safetensors")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": len(successors),
        "hidden_size": _HIDDEN_SIZE,
        "intermediate_size": _HEAD_DIM,
        "head_dim": _HEAD_DIM,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": MAX_SEQ_LEN,
        "eos_token_id": 0,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
