import json
from types import SimpleNamespace

import pytest

from backends.protocol.requests import Output
from backends.structured_output.text_constraint import ConstraintFactory
from endpoints.generation.parameters import ChatParameters
from endpoints.generation.preparation import prepare_chat
from endpoints.http.body import validate
from endpoints.openai.encoders import ChatReply
from loaders.settings.limits import LimitSettings
from loaders.settings.model import ModelSettings
from loaders.tokenization.model_text import load_model_text
from tests.support.tool_models import make_tool_model


@pytest.fixture(scope="session")
def tool_folder(tmp_path_factory):
    return make_tool_model(tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="session")
def tokenizer(tool_folder):
    return load_model_text(tool_folder, ModelSettings(model_name="m"), tool_folder).tokenizer


@pytest.fixture(scope="session")
def prepare(tool_folder, tokenizer):
    """The first choice of a chat request, for a model that has a text side and no workers."""

    def prepare(template, settings=None, *, folder=tool_folder, **fields):
        chosen = ModelSettings(model_name="m", prompt_template=template, **settings or {})
        known = tokenizer if folder == tool_folder else None
        text = load_model_text(folder, chosen, tool_folder.parent / "templates", known)
        sizes = {"vocab_size": len(text.tokenizer.pieces), "max_seq_len": 8192}
        plan = SimpleNamespace(spec=SimpleNamespace(adapters=()))
        model = SimpleNamespace(id="m", plan=plan, text=text, settings=chosen, **sizes)
        parameters = validate(ChatParameters, {"messages": [{"role": "user", "content": "Hi"}]} | fields)
        return prepare_chat(parameters, model, LimitSettings()).choices[0]

    return prepare


@pytest.fixture(scope="session")
def answer(tokenizer):
    """The reply's choice, had the model written this text or these ids."""

    def answer(choice, written, *, is_cut=False):
        ids = tokenizer.encode_exactly(written) if isinstance(written, str) else written
        outputs = [Output(0, token_id) for token_id in ids]
        if is_cut:
            outputs[-1].finish_reason = "length"
        for output in [*outputs, Output(0, tokenizer.eos_id, "stop")]:
            if choice.finish_reason is None:
                choice.add(output)
        return json.loads(ChatReply("m", tokenizer, include_usage=False).whole([choice.take()], {}))[
            "choices"
        ][0]

    return answer


@pytest.fixture(scope="session")
def guides(tool_folder, tokenizer):
    return ConstraintFactory(tool_folder, len(tokenizer.pieces))


@pytest.fixture(scope="session")
def admits(guides, tokenizer):
    def admits(choice, text):
        guide, ids = guides.create(choice.request), [*tokenizer.encode_exactly(text), tokenizer.eos_id]
        return all(guide.token_mask(ids[:place])[token_id] for place, token_id in enumerate(ids))

    return admits
