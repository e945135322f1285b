from collections import Counter

from backends.protocol.images import Image, ImageSpan
from backends.serving.load_balancer import LoadBalancer
from loaders.models.vision.base import Size


def test_idle_replicas_take_turns_and_the_least_loaded_wins():
    balancer = LoadBalancer([4096] * 3, max_batch_size=8)
    assert [balancer.choose([number], {0: 0, 1: 0, 2: 0}) for number in range(4)] == [0, 1, 2, 0]
    assert balancer.choose([9], {0: 1, 1: 3, 2: 2}) == 0
    assert balancer.choose([9], {1: 3, 2: 2}) == 2


def test_a_conversation_stays_where_its_prefix_is_unless_it_would_queue():
    balancer, history = LoadBalancer([4096] * 2, max_batch_size=3), list(range(1000))
    assert balancer.choose(history, {0: 0, 1: 0}) == 0
    assert balancer.choose([*history, 1, 2], {0: 2, 1: 0}) == 0
    assert balancer.choose([*history, 3, 4], {0: 3, 1: 0}) == 1


def test_a_prefix_draws_no_request_of_another_namespace():
    balancer, history = LoadBalancer([4096] * 2, max_batch_size=8), list(range(1000))
    assert balancer.choose(history, {0: 0, 1: 0}, b"ann") == 0
    assert balancer.choose(history, {0: 1, 1: 0}, b"ann") == 0
    assert balancer.choose(history, {0: 1, 1: 0}, b"bo") == 1


def test_a_prefix_draws_no_request_with_another_image():
    balancer, prompt = LoadBalancer([4096] * 2, max_batch_size=8), [5] * 1000
    red, blue = ([ImageSpan(3, 900, Image.of(Size(1, 1), rgb))] for rgb in (b"\xff\0\0", b"\0\0\xff"))
    assert balancer.choose(prompt, {0: 0, 1: 0}, images=red) == 0
    assert balancer.choose(prompt, {0: 1, 1: 0}, images=red) == 0
    assert balancer.choose(prompt, {0: 1, 1: 0}, images=blue) == 1


def test_a_prompt_that_everyone_shares_does_not_idle_the_other_replicas():
    balancer, loads = LoadBalancer([100_000] * 4, max_batch_size=128), Counter(dict.fromkeys(range(4), 0))
    for number in range(40):
        loads[balancer.choose([7] * 20_000 + [number], loads)] += 1
    assert min(loads.values()) >= 9


def test_a_prefix_is_forgotten_once_the_cache_must_have_dropped_it():
    balancer = LoadBalancer([512, 512], max_batch_size=8)
    balancer.choose([1] * 512, {0: 0})
    balancer.choose([2] * 512, {0: 0})
    assert balancer.choose([1] * 512, {0: 1, 1: 0}) == 1
