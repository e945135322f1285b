import random

from loaders.tokenization.detokenizer import Detokenizer


def stream(tokenizer, ids, *, hidden_ids=frozenset(), opens_text=True):
    detokenizer = Detokenizer(tokenizer, hidden_ids=hidden_ids, opens_text=opens_text)
    return [*map(detokenizer.add, ids), detokenizer.finish()]


def test_streamed_text_equals_transformers_and_has_whole_characters_only(pair, random_text):
    ours, theirs = pair
    generator = random.Random(2)
    for _ in range(400):
        ids = ours.encode(random_text(generator, ["<|im_end|>", "<think>"]))
        for hidden_ids in (frozenset(), ours.special_ids):
            pieces = stream(ours, ids, hidden_ids=hidden_ids)
            assert "".join(pieces) == theirs.decode(ids, skip_special_tokens=bool(hidden_ids))
            assert not any("\ufffd" in piece for piece in pieces)


def test_every_token_reads_as_in_transformers(pair):
    ours, theirs = pair
    [anchor] = ours.encode("a", add_bos=False)
    rows = [[anchor, token_id] for token_id in range(len(theirs))]
    assert ["".join(stream(ours, row)) for row in rows] == theirs.batch_decode(rows)


def test_any_ids_read_as_their_bytes_do(pair):
    tokenizer, _ = pair
    generator = random.Random(3)
    partial = [
        i for i, piece in enumerate(tokenizer.pieces) if piece.decode(errors="ignore").encode() != piece
    ]
    for _ in range(500):
        pool = generator.choice([partial, range(len(tokenizer.pieces) + 5000)])
        ids = generator.choices(pool, k=12)
        whole = b"".join(map(tokenizer.piece, ids)).decode(errors="replace")
        assert "".join(stream(tokenizer, ids, opens_text=False)) == whole


def test_a_character_of_four_byte_tokens_comes_out_once(pair):
    tokenizer, _ = pair
    ids = [tokenizer.pieces.index(bytes([byte])) for byte in "😀".encode()]
    assert stream(tokenizer, ids) == ["", "", "", "😀", ""]
    assert stream(tokenizer, ids[:3]) == ["", "", "", "\ufffd"]


def test_a_completion_keeps_its_opening_space(pair):
    tokenizer, _ = pair
    ids = tokenizer.encode("Hello big world", add_bos=False)
    assert stream(tokenizer, ids[1:], opens_text=False) == [" big", " world", ""]
    assert stream(tokenizer, ids, opens_text=True) == ["Hello", " big", " world", ""]


def test_ids_beyond_the_vocabulary_read_as_nothing(pair):
    tokenizer, _ = pair
    hello, world = tokenizer.encode("Hello world", add_bos=False)
    assert "".join(stream(tokenizer, [128_255, hello, len(tokenizer.pieces), world])) == "Hello world"
