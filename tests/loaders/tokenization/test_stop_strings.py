import random

from loaders.tokenization.detokenizer import Detokenizer, StopStrings


def run(stops, pieces, min_pieces=0):
    matcher = StopStrings(stops)
    released = []
    for index, piece in enumerate(pieces):
        released.append(matcher.add(piece, may_stop=index >= min_pieces))
        if matcher.found:
            return released
    return [*released, matcher.finish()]


def search_the_whole_text(stops, pieces, min_pieces=0):
    for count in range(min_pieces + 1, len(pieces) + 1):
        text, before = "".join(pieces[:count]), len("".join(pieces[: count - 1]))
        for start in range(len(text)):
            if any(text.startswith(stop, start) and start + len(stop) > before for stop in stops):
                return text[:start]
    return "".join(pieces)


def test_a_stop_string_over_three_tokens():
    assert run(["STOP"], ["go S", "TO", "P now"]) == ["go ", "", ""]


def test_a_near_miss_is_released_at_once_or_at_the_end():
    assert run(["STOP"], ["ST", "AR", " STO"]) == ["", "STAR", " ", "STO"]


def test_an_empty_stop_string_stops_nothing():
    assert run([""], ["a", "b"]) == ["a", "b", ""]


def test_overlapping_stop_strings_agree_with_a_search_of_the_whole_text():
    generator = random.Random(4)

    def word(minimum, maximum):
        return "".join(generator.choices("abc", k=generator.randint(minimum, maximum)))

    for _ in range(5000):
        stops = [word(1, 5) for _ in range(generator.randint(1, 3))]
        pieces = [word(0, 3) for _ in range(8)]
        minimum = generator.choice([0, 0, 2, 5])
        assert "".join(run(stops, pieces, minimum)) == search_the_whole_text(stops, pieces, minimum)


def test_stop_strings_on_real_tokens(pair, random_text):
    tokenizer, _ = pair
    generator = random.Random(5)
    for _ in range(400):
        text = "x" + random_text(generator)
        start = generator.randrange(len(text))
        stop = text[start : start + generator.randint(1, 8)] + generator.choice(["", "", "?"])
        detokenizer = Detokenizer(tokenizer, hidden_ids=tokenizer.special_ids, opens_text=True)
        pieces = map(detokenizer.add, tokenizer.encode(text))
        assert "".join(run([stop], pieces)) == text.partition(stop)[0]
