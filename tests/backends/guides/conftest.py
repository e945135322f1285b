import random
import shutil
from importlib.metadata import distribution

import numpy
import pytest

from backends.guides.guides import Guides
from backends.guides.rules import Rules
from backends.requests import Request
from loaders.settings import ModelSettings
from loaders.text.detokenizer import Detokenizer
from loaders.text.model_text import load_model_text

END = 2  # in both vocabularies


class Writer:
    """Stands in for the engine, and asks about each output before it is reviewed, as the engine may."""

    def __init__(self, folder, vocab_size):
        self.guides = Guides(folder, vocab_size)
        self.size = vocab_size
        self.tokenizer = load_model_text(folder, ModelSettings(), folder).tokenizer

    def ids(self, *texts):
        return [
            self.tokenizer.pieces.index(text if isinstance(text, bytes) else text.encode()) for text in texts
        ]

    def guide(self, *, stops=(END,), max_tokens=200, **rules):
        request = Request([1], max_tokens, stop_token_ids=frozenset(stops), rules=Rules(**rules))
        return self.guides.guide_for(request)

    def write(self, wish=(), *, seed=0, among=None, stops=(END,), max_tokens=200, **rules):
        """Draws `wish` wherever it may, and otherwise at random, from `among` if it can."""
        guide, chooser = self.guide(stops=stops, max_tokens=max_tokens, **rules), random.Random(seed)
        output, released = [], []
        mask = guide.allowed(output)
        while True:
            mask = numpy.ones(self.size, bool) if mask is None else mask
            assert mask.shape == (self.size,)
            if len(output) < len(wish) and mask[wish[len(output)]]:
                output.append(wish[len(output)])
            else:
                liked = [token_id for token_id in among or () if mask[token_id]]
                output.append(int(chooser.choice(liked or mask.nonzero()[0])))
            finished = output[-1] in stops or len(output) == max_tokens
            mask = guide.allowed(output)
            kept, safe = guide.review(output, finished)
            assert len(released) <= safe <= kept
            assert output[: len(released)] == released
            released = output[:safe]
            if kept < len(output):
                del output[kept:]
                mask = guide.allowed(output)
            elif finished:
                assert released == output
                return output

    def text(self, wish=(), **options):
        """What a client would see, with "$" for the stop token."""
        output = self.write(wish, **options)
        has_ended = output[-1] in options.get("stops", (END,))
        reader = Detokenizer(
            self.tokenizer, hidden_ids=self.tokenizer.special_ids, opens_text=options.get("opens_text", False)
        )
        return (
            "".join(map(reader.add, output[:-1] if has_ended else output)) + reader.finish() + "$" * has_ended
        )


@pytest.fixture(scope="session")
def smol(smol_folder):
    return Writer(smol_folder, 49152)


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    """Only a tokenizer.model, and a vocabulary padded past it."""
    folder = tmp_path_factory.mktemp("mistral")
    source = distribution("mistral_common").locate_file("mistral_common/data/tokenizer.model.v1")
    shutil.copy(source, folder / "tokenizer.model")
    return Writer(folder, 32064)


@pytest.fixture(params=["smol", "mistral"])
def writer(request):
    return request.getfixturevalue(request.param)
