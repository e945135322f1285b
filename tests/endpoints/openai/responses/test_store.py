import json
import random
import tracemalloc

import pytest

from endpoints.openai.responses.store import Entry, ResponseJson, ResponseStore

NO_LIMIT = float("inf")


def add(store, owner, name, inputs, limit_bytes=NO_LIMIT):
    response = ResponseJson(json.dumps({"id": name}).encode(), json.dumps({"tools": "t" * 20_000}).encode())
    outputs = {f"item {name}": Entry("assistant", f"reply {name}")}
    store.add(owner, name, response, inputs, outputs, limit_bytes=limit_bytes)
    return [*inputs, *outputs.values()]


def question(turn):
    return Entry("user", f"{turn:1000}")


@pytest.mark.parametrize("resends", [False, True], ids=["previous_response_id", "whole history"])
def test_memory_is_linear_in_a_conversation_and_is_counted(resends):
    store, sizes = ResponseStore(), []
    tracemalloc.start()
    for turn in range(200):
        history = store.conversation(b"", str(turn - 1)) or []
        if resends:
            history = [Entry(entry.kind, entry.content.encode().decode()) for entry in history]
        add(store, b"", str(turn), [*history, question(turn)])
        sizes.append(store.size_bytes)
    del history
    used_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sizes[199] <= 2 * sizes[99]
    assert sizes[199] / 2 < used_bytes < sizes[199] < 200 * 5000


def test_the_least_recently_used_response_of_the_largest_key_goes_first():
    store = ResponseStore()
    add(store, b"modest", "kept", [question(0)], 100_000)
    for turn in range(100):
        add(store, b"greedy", str(turn), [question(turn)], 100_000)
        assert store.get(b"greedy", "0")
    assert json.loads(store.get(b"modest", "kept")) == {"id": "kept", "tools": "t" * 20_000}
    assert (store.get(b"greedy", "1"), store.item(b"greedy", "item 1")) == (None, None)


def test_a_response_over_the_limit_displaces_nothing():
    store = ResponseStore()
    add(store, b"", "small", [question(0)], 100_000)
    add(store, b"", "large", [Entry("user", "a" * 100_000)], 100_000)
    assert (bool(store.get(b"", "small")), store.get(b"", "large")) == (True, None)


@pytest.mark.parametrize("seed", range(5))
def test_branching_conversations_stay_whole_through_deletions_and_evictions(seed):
    rng, store, added = random.Random(seed), ResponseStore(), {}
    for name in map(str, range(300)):
        owner, earlier = rng.choice([b"a", b"b"]), str(int(name) - rng.randint(1, 6))
        if rng.random() < 0.3:
            store.delete(owner, earlier)
            assert store.conversation(owner, earlier) is None
        history = store.conversation(owner, earlier)
        assert history is None or history == added[owner, earlier]
        added[owner, name] = add(store, owner, name, [*(history or []), question(rng.randrange(3))], 120_000)
        assert store.item(owner, f"item {name}") == added[owner, name][-1]
        assert store.size_bytes <= 120_000
    assert sum(store.delete(*key) for key in added) > 10
    assert store.size_bytes == 0
