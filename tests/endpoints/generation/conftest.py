import json
from types import SimpleNamespace

import pytest

from backends.protocol.requests import Output
from backends.structured_output.grammar_check import GrammarChecker
from backends.structured_output.text_constraint import ConstraintFactory
from endpoints.generation.parameters import ChatParameters
from endpoints.generation.preparation import prepare_chat
from endpoints.generation.reply_setup import may_check_grammar
from endpoints.http.body import validate
from endpoints.openai.encoders import ChatEncoder
from loaders.models.families import FAMILIES
from loaders.settings.limits import LimitSettings
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text
from tests.support.tool_models import make_tool_model


@pytest.fixture(scope="session")
def tool_folder(tmp_path_factory):
    return make_tool_model(tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="session")
def tokenizer(tool_folder):
    return load_model_text(open_source(tool_folder), ModelSettings(model_name="m"), tool_folder).tokenizer


@pytest.fixture(scope="session")
def prepare(tool_folder, tokenizer):
    """Returns the first choice of a chat request, for a model that has no workers."""
    checker = GrammarChecker()

    def prepare(template, settings=None, *, folder=tool_folder, family="llama", **fields):
        chosen = ModelSettings(model_name="m", prompt_template=template, **settings or {})
        known = tokenizer if folder == tool_folder else None
        text = load_model_text(
            open_source(folder),
            chosen,
            tool_folder.parent / "templates",
            known,
            FAMILIES[family].family,
        )
        sizes = {"vocab_size": len(text.tokenizer.pieces), "max_seq_len": 8192}
        plan = SimpleNamespace(spec=SimpleNamespace(loras=()))
        model = SimpleNamespace(id="m", plan=plan, text=text, settings=chosen, **sizes)
        parameters = validate(ChatParameters, {"messages": [{"role": "user", "content": "Hi"}]} | fields)
        # A request that is not expected to wait for a checker may run on the event loop, so it gets none.
        allowed = checker if may_check_grammar(parameters, model) else None
        return prepare_chat(parameters, model, LimitSettings(), allowed).choices[0]

    return prepare


@pytest.fixture(scope="session")
def answer(tokenizer):
    """Returns the choice that a client would get if the model generated this text or these ids."""

    def answer(choice, written, *, is_cut=False):
        ids = tokenizer.encode_raw(written) if isinstance(written, str) else written
        outputs = [Output(0, token_id) for token_id in ids]
        if is_cut:
            outputs[-1].finish_reason = "length"
        for output in [*outputs, Output(0, tokenizer.eos_id, "stop")]:
            if choice.finish_reason is None:
                choice.add(output)
        encoder = ChatEncoder("m", tokenizer, include_usage=False)
        return json.loads(encoder.encode_response([choice.take()], {}))["choices"][0]

    return answer


@pytest.fixture(scope="session")
def constraints(tool_folder, tokenizer):
    """Returns a new constraint for a choice."""
    factory = ConstraintFactory(tool_folder, len(tokenizer.pieces))
    return lambda choice: factory.compile(choice.request).create(choice.request.max_tokens)


@pytest.fixture(scope="session")
def admits(constraints, tokenizer):
    def admits(choice, text):
        constraint, ids = constraints(choice), [*tokenizer.encode_raw(text), tokenizer.eos_id]
        return all(token_id in constraint.token_mask(ids[:index]) for index, token_id in enumerate(ids))

    return admits
