"""Prompts with images on the simulated device, with an encoder that finishes when the test lets it."""

import random
from concurrent.futures import Future

import msgspec
import pytest
from msgspec.structs import replace

from backends.protocol.images import Image, locate_images
from backends.protocol.messages import Command, Submit
from backends.protocol.requests import Guidance, Request
from backends.scheduler.images import EncoderCache
from backends.scheduler.pending_queue import PendingQueue
from loaders.models.vision.base import Size, TowerShape, VisionSpec
from loaders.planner.plan import EngineLimits, min_window_tokens
from loaders.planner.vision_memory import PREFETCHED_IMAGES
from tests.support.scheduler_simulation import Simulation, expected_output

IMAGE_TOKEN, MAX_TOKENS = 9, 11
VISION = VisionSpec(
    image_token_id=IMAGE_TOKEN,
    resample=0,
    token_side=1,
    max_tokens=MAX_TOKENS,
    tower=TowerShape(1, 1, 1, 1),
    num_parameters=0,
)


def image(tokens, shade=0):
    return Image.of(Size(tokens, 1), bytes(range(shade, shade + tokens)) * 3)


def request_of(*parts, max_tokens=3, **fields):
    prompt = [
        token
        for part in parts
        for token in ([IMAGE_TOKEN] * part.size.width if isinstance(part, Image) else part)
    ]
    images = [part for part in parts if isinstance(part, Image)]
    return Request(prompt, max_tokens, images=locate_images(prompt, images, VISION), **fields)


class ImageSimulation(Simulation):
    """An image token's embedding is one byte of the image."""

    def __init__(self, limits, num_blocks, bidirectional=None, **options):
        self.jobs, self.bidirectional = [], bidirectional
        self.cache = EncoderCache(
            replace(VISION, bidirectional=bidirectional), self.encode, lambda _: None, 20
        )
        super().__init__(limits, num_blocks, block_tokens=4, encoder_cache=self.cache, **options)

    def encode(self, caller, image):
        self.jobs.append((Future(), image))
        return self.jobs[-1][0]

    def finish_job(self):
        job, image = self.jobs.pop(0)
        if job.set_running_or_notify_cancel():
            job.set_result(memoryview(image.pixels[: image.size.width]))

    def run(self, steps):
        for _ in range(steps):
            self.launch_steps()
            self.collect_step()

    def execute(self, step):
        for chunk in step.chunks:
            spans = chunk.sequence.request.images
            expected = [
                (position, span.image.pixels[position - span.start])
                for span in spans
                for position in range(max(span.start, chunk.start), min(span.stop, chunk.stop))
            ]
            assert expected == [
                pair for part in chunk.images for pair in zip(part.tokens[:, 0], part.embeddings, strict=True)
            ]
            assert not (self.bidirectional and any(span.start < chunk.stop < span.stop for span in spans))
        return super().execute(step)


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_with_its_own_embeddings(seed):
    rng = random.Random(seed)
    bidirectional, window, stages = rng.choice([None, "all"]), rng.choice([0, 6]), rng.choice([1, 1, 2])
    limits = EngineLimits(
        120, rng.randint(1, 5), rng.randint(1, 16), image_tokens=MAX_TOKENS * bool(bidirectional)
    )
    limits = replace(
        limits,
        window_tokens=window and min_window_tokens(window, limits.max_step_tokens),
        state_slots=rng.choice([0, 9]),
    )
    options = {"stages": stages, "depth": 2, "chance": rng, "sliding_window": window}
    simulation, requests = ImageSimulation(limits, rng.randint(34, 50), bidirectional, **options), {}
    for _ in range(5000):
        if len(requests) < 16 and rng.random() < 0.3:
            kinds = [image(2), image(7), image(7, 50), image(MAX_TOKENS), [1], [2, 3, 1, 2, 3]]
            guidance = Guidance(2.0, [1, 2]) if rng.random() < 0.15 else None
            request = request_of(
                *rng.choices(kinds, k=rng.randint(0, 7)), [3], max_tokens=9, guidance=guidance
            )
            simulation.add(len(requests), request)
            requests[len(requests)] = request
        if simulation.jobs and rng.random() < 0.4:
            simulation.finish_job()
        simulation.run(1)
        if len(simulation.finished) == 16:
            break
    assert simulation.outputs == {number: expected_output(request) for number, request in requests.items()}
    assert not simulation.cache._held and simulation.cache._evictable_bytes <= 20


def test_text_passes_an_image_that_is_being_encoded_and_a_sibling_waits_for_its_cache():
    simulation = ImageSimulation(EngineLimits(120, 4, 32), 40)
    simulation.add(0, request_of([1], image(MAX_TOKENS), [2]))
    simulation.add(1, request_of([3, 2, 1]))
    simulation.add(2, request_of([1], image(MAX_TOKENS), [2]))
    simulation.run(6)
    assert list(simulation.finished) == [1]
    simulation.finish_job()
    simulation.drain()
    assert simulation.computed[2] == simulation.computed[0] - 12


def test_only_a_few_images_are_encoded_ahead_and_a_cancel_takes_them_back():
    simulation = ImageSimulation(EngineLimits(120, 4, 32), 40)
    simulation.add(0, request_of(*(image(3, shade) for shade in range(20)), [1]))
    simulation.run(3)
    simulation.scheduler.finish(0)
    assert [job.cancelled() for job, _ in simulation.jobs] == [True] * PREFETCHED_IMAGES


def test_an_error_in_the_encoder_fails_only_its_request_and_is_not_cached(tiny_folder):
    simulation = ImageSimulation(EngineLimits(120, 4, 32), 40)
    pending = PendingQueue(simulation.scheduler, tiny_folder, 1024, lambda: None)
    simulation.add(0, request_of(image(3), [1]))
    simulation.add(1, request_of(image(4), [1]))
    simulation.run(1)
    simulation.jobs.pop(0)[0].set_exception(MemoryError("no room"))
    assert pending.abort_unencodable() == [(0, "An image could not be encoded: no room", False)]
    simulation.add(2, request_of(image(3), [1]))
    simulation.run(1)
    simulation.finish_job()
    simulation.finish_job()
    simulation.drain()
    assert sorted(simulation.finished) == [1, 2]


def test_the_choices_of_a_request_send_their_pixels_once():
    requests = [(number, request_of(image(11), image(7), image(11), [1])) for number in range(3)]
    message = msgspec.msgpack.encode(Submit.pack(requests))
    assert message.count(image(11).pixels) == 1
    assert msgspec.msgpack.decode(message, type=Command).unpack() == requests
