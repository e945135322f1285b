import random
import shutil
from importlib.metadata import distribution

import pytest

from backends.protocol.requests import ConstraintSpec, Request
from backends.structured_output.text_constraint import ConstraintFactory
from backends.structured_output.token_mask import TokenMask, mask_bytes
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.detokenizer import Detokenizer
from loaders.tokenization.model_text import load_model_text

END = 2  # in both vocabularies


class FakeEngine:
    """Calls a constraint as the real engine does, with a scripted or random model."""

    def __init__(self, folder, vocab_size):
        self.factory = ConstraintFactory(folder, vocab_size)
        self.size = vocab_size
        self.tokenizer = load_model_text(open_source(folder), ModelSettings(), folder).tokenizer

    def ids(self, *texts):
        return [
            self.tokenizer.pieces.index(text if isinstance(text, bytes) else text.encode()) for text in texts
        ]

    def constraint(self, *, stops=(END,), max_tokens=200, **spec):
        request = Request([1], max_tokens, stop_token_ids=frozenset(stops), constraint=ConstraintSpec(**spec))
        return self.factory.compile(request).create(max_tokens)

    def write(self, preferred=(), *, seed=0, among=None, stops=(END,), max_tokens=200, **spec):
        """Picks `preferred` where the mask allows it, and else a random token, from `among` if possible."""
        constraint = self.constraint(stops=stops, max_tokens=max_tokens, **spec)
        generator = random.Random(seed)
        output, released = [], []
        while True:
            mask = constraint.token_mask(output) or TokenMask.full(self.size)
            assert len(mask.bits) == mask_bytes(self.size)
            if len(output) < len(preferred) and preferred[len(output)] in mask:
                output.append(preferred[len(output)])
            else:
                candidates = [token_id for token_id in among or () if token_id in mask]
                output.append(generator.choice(candidates or mask.ids()))
            finished = output[-1] in stops or len(output) == max_tokens
            kept, safe = constraint.review(output, finished)
            assert len(released) <= safe <= kept
            assert output[: len(released)] == released
            released = output[:safe]
            if kept < len(output):
                del output[kept:]
            elif finished:
                assert released == output
                return output

    def text(self, preferred=(), **options):
        """Returns what a client would see, with "$" for the stop token."""
        output = self.write(preferred, **options)
        has_ended = output[-1] in options.get("stops", (END,))
        detokenizer = Detokenizer(
            self.tokenizer, hidden_ids=self.tokenizer.special_ids, opens_text=options.get("opens_text", False)
        )
        text = "".join(map(detokenizer.add, output[:-1] if has_ended else output))
        return text + detokenizer.finish() + "$" * has_ended


@pytest.fixture(scope="session")
def smol(smol_folder):
    return FakeEngine(smol_folder, 49152)


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    """This folder has only a tokenizer.model, and the model's vocabulary is padded past it."""
    folder = tmp_path_factory.mktemp("mistral")
    source = distribution("mistral_common").locate_file("mistral_common/data/tokenizer.model.v1")
    shutil.copy(source, folder / "tokenizer.model")
    return FakeEngine(folder, 32064)


@pytest.fixture(params=["smol", "mistral"])
def engine(request):
    return request.getfixturevalue(request.param)
