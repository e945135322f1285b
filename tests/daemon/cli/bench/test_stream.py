import json
import random
from itertools import pairwise

import pytest

from daemon.cli.bench.client import StreamReader
from daemon.cli.bench.workloads import BenchError, Timing, choose_workloads

DONE = b"data: [DONE]\n\n"


def event(text, finish_reason=None):
    body = {"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}], "usage": None}
    return b"data: " + json.dumps(body, ensure_ascii=False).encode() + b"\n\n"


def usage(prompt_tokens=128, completion_tokens=256):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return b"data: " + json.dumps({"choices": [], "usage": counts}).encode() + b"\n\n"


def read(*pieces):
    """Piece n arrives n seconds after the request was sent."""
    reader = StreamReader(sent_s=0)
    for second, piece in enumerate(pieces, start=1):
        reader.feed(piece, second)
    return reader.finish(128, 256)


def score(name, *timings):
    return choose_workloads([name])[0].score(timings)


def test_only_events_with_tokens_move_the_clock():
    timing = read(b": ping\n\n", event(""), event("a"), event("bc"), event("d", "length"), usage(), DONE)
    assert timing == Timing(
        0, first_token_s=3, last_token_s=5, output_tokens=256, first_arrival_fraction=0.25
    )
    assert score("single", timing) == 255 / 2
    assert score("prompt", timing) == 3000


def test_throughput_spans_the_first_request_sent_to_the_last_token():
    assert score("team", Timing(1, 2, 3, 256, 0), Timing(2, 4, 5, 256, 0)) == 512 / 4


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_stream_may_be_cut_anywhere(newline):
    stream = (event("é🙂") + event(" b", "length") + usage(129) + DONE).replace(b"\n", newline)
    rng = random.Random(0)
    for _ in range(200):
        cuts = [0, *sorted(rng.sample(range(1, len(stream)), 12)), len(stream)]
        timing = read(*(stream[start:stop] for start, stop in pairwise(cuts)))
        first_line_end = stream.index(b"\n")
        assert timing.first_token_s == sum(cut <= first_line_end for cut in cuts)
        assert timing.output_tokens == 256


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([], "ended before"),
        ([event("a"), usage(), DONE], "ended before"),
        ([event("a", "length"), DONE], "include_usage"),
        ([event("a", "stop"), usage(completion_tokens=12)], "12 tokens instead of 256.*'stop'.*ignore_eos"),
        ([event("a", "length"), usage(completion_tokens=257)], "257 tokens instead of 256"),
        ([event("a", "length"), usage(prompt_tokens=64)], "64 of 128 prompt tokens"),
        ([event("a"), b'data: {"error": {"message": "worker\\ndied"}}\n\n'], r"mid-stream: 'worker\\ndied'"),
        ([b"data: <html>\n"], "not a completion"),
        ([b'data: {"choices": [{"text": "\xff"}]}\n'], "not a completion"),
        ([b"x" * 700_000] * 2, "a line of more than"),
    ],
)
def test_a_failed_or_short_answer_is_an_error(pieces, message):
    with pytest.raises(BenchError, match=message):
        read(*pieces)


@pytest.mark.parametrize(
    "pieces",
    [[event("abc") + event("d", "length")], [event("abc"), event("d", "length")], [event("", "length")]],
)
def test_a_burst_is_not_mistaken_for_fast_decoding(pieces):
    with pytest.raises(BenchError, match="arrived at once"):
        score("single", read(*pieces, usage()))


def stream_with(*arrivals_s):
    return Timing(0, arrivals_s[0], arrivals_s[-1], 256, 0, arrivals_s)


@pytest.mark.parametrize(
    ("arrivals_s", "gap_s"),
    [
        ((1, 19, 21, 24, 25, 27, 29, 31, 90), 3),  # longer gaps before and after the wait
        ((1, 19, 35, 36), 16),  # no arrival during the wait
        ((1, 20, 22, 30, 90), 8),
    ],
)
def test_stall_is_the_longest_gap_that_overlaps_the_late_prompts_wait(arrivals_s, gap_s):
    steady, late = stream_with(*range(1, 40)), Timing(20, 30, 30, 1, 1)
    assert score("stall", steady, stream_with(*arrivals_s), late) == 1000 * gap_s


def test_stall_has_no_score_if_one_stream_ended_early():
    with pytest.raises(BenchError, match=r"a stream ended before.*3 requests at once"):
        score("stall", stream_with(1, 25, 31), stream_with(1, 25, 29), Timing(20, 30, 30, 1, 1))


def test_prefix_is_the_first_wait_over_the_second():
    assert score("prefix", Timing(1, 11, 11, 1, 1), Timing(12, 14, 14, 1, 1)) == 5


def test_events_that_come_together_are_one_arrival():
    arrivals_s = []
    reader = StreamReader(0, arrivals_s.append)
    for second, piece in enumerate(
        [event(""), event("a") + event("b"), b": ping\n\n", event("c"), usage()], 1
    ):
        reader.feed(piece, second)
    assert arrivals_s == [2, 4]
