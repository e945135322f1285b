"""The benchmark against a scripted server, which can misbehave in ways that the daemon does not."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from daemon.cli.bench.measure import measure
from daemon.cli.bench.workloads import BenchError, choose_workloads
from daemon.cli.console.address import ServerAddress


async def answer(request, body):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return await finish(response, body)


async def finish(response, body):
    usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
    event = {"choices": [{"text": "words", "finish_reason": "length"}], "usage": usage}
    await response.write(f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode())
    return response


def bench(complete, workloads, *, runs=1, timeout_s=60, models=("first", "second")):
    async def completions(request):
        return await complete(request, await request.json())

    async def list_models(request):
        return web.json_response({"data": [{"id": name} for name in models]})

    async def run():
        app = web.Application()
        app.add_routes([web.post("/v1/completions", completions), web.get("/v1/models", list_models)])
        async with TestServer(app, host="127.0.0.1") as server:
            target = ServerAddress(str(server.make_url("/v1")), "key")
            chosen = choose_workloads([workloads])
            return await measure(target, chosen, model=None, runs=runs, timeout_s=timeout_s, progress=print)

    return asyncio.run(run())


def test_full_holds_256_fresh_greedy_requests_open_at_once():
    bodies, everyone = [], asyncio.Barrier(256)

    async def complete(request, body):
        assert request.headers["Authorization"] == "Bearer key"
        bodies.append(body)
        await everyone.wait()
        return await answer(request, body)

    (result,) = bench(complete, "full", runs=3).workloads
    assert result.error is None
    assert result.median == sorted(run.value for run in result.runs)[1]
    assert [body["max_tokens"] for body in bodies] == [16] * 256 + [256] * 768
    assert len({tuple(body["prompt"][:16]) for body in bodies}) == 1024
    assert {(len(b["prompt"]), b["model"], b["temperature"], b["ignore_eos"]) for b in bodies} == {
        (512, "first", 0, True)
    }


def test_one_failed_request_fails_its_workload_and_no_other():
    seen = []

    async def complete(request, body):
        seen.append(body)
        if len(seen) == 70:  # in the second timed run
            return web.json_response({"error": {"message": "\x1b[2Jbusy"}}, status=503)
        return await answer(request, body)

    report = bench(complete, "team, Prompt", runs=2)
    team, prompt = report.workloads
    assert (team.median, team.runs) == (None, ())
    assert team.error.endswith(r"answered 503: '\x1b[2Jbusy'")
    assert report.errors() == [f"team: {team.error}"]
    assert "failed" in report.table()
    assert prompt.median > 0


def test_agents_share_a_fresh_prefix_and_extend_their_own_prompts_turn_by_turn():
    prompts, everyone = [], asyncio.Barrier(8)

    async def complete(request, body):
        prompts.append(tuple(body["prompt"]))
        await everyone.wait()
        return await answer(request, body)

    (result,) = bench(complete, "agents").workloads
    assert (result.error, result.turns) == (None, 4)
    warm_up, timed = prompts[:32], prompts[32:]
    assert [len(prompt) for prompt in timed] == [
        12_288 + 1024 * turn for turn in (1, 2, 3, 4) for _ in range(8)
    ]
    assert len(set(timed)) == 32 and {prompt[:-1024] for prompt in timed[8:]} == set(timed[:24])
    assert len({prompt[:12_288] for prompt in timed}) == 1 and warm_up[0][:16] != timed[0][:16]
    assert choose_workloads(["agents"])[0].context_tokens == len(timed[-1]) + 128


def test_json_and_penalties_are_team_with_other_settings():
    bodies = []

    async def complete(request, body):
        bodies.append(body)
        return await answer(request, body)

    assert [result.sampled for result in bench(complete, "json,penalties").workloads] == [True, True]
    constrained, penalized = bodies[63], bodies[-1]
    assert len(bodies) == 128 and "response_format" not in penalized
    assert constrained["temperature"] == 1
    assert constrained["response_format"]["json_schema"]["schema"]["type"] == "array"
    assert (penalized["top_k"], penalized["presence_penalty"], penalized["repetition_penalty"]) == (
        20,
        1.5,
        1.05,
    )


async def hang(request, body):
    await asyncio.sleep(30)


async def break_off(request, body):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    request.transport.close()
    return response


async def ignore_stream(request, body):
    return web.json_response({"choices": []})


async def redirect(request, body):
    raise web.HTTPTemporaryRedirect("/v1/models")


@pytest.mark.parametrize(
    ("complete", "timeout_s", "message"),
    [
        (hang, 1, "raise --timeout"),
        (break_off, 60, "broke off"),
        (ignore_stream, 60, "not with a stream"),
        (redirect, 60, "answered 307"),
    ],
)
def test_a_broken_exchange_is_named(complete, timeout_s, message):
    assert message in bench(complete, "prompt", timeout_s=timeout_s).workloads[0].error


def test_a_server_without_models_is_named():
    with pytest.raises(BenchError, match="--model"):
        bench(answer, "prompt", models=())


def test_an_unknown_workload_lists_the_known_ones():
    with pytest.raises(BenchError, match="'ful'; choose among single, prompt, team, full, long"):
        choose_workloads(["single", "ful"])


def test_the_default_workloads():
    assert [workload.name for workload in choose_workloads([])] == [
        "single",
        "prompt",
        "team",
        "full",
        "long",
    ]


def test_prefix_sends_a_fresh_prefix_twice_in_turn():
    prompts, open_requests = [], []

    async def complete(request, body):
        open_requests.append(body)
        await asyncio.sleep(0.01)
        assert open_requests == [body]
        prompts.append(tuple(open_requests.pop()["prompt"]))
        return await answer(request, body)

    report = bench(complete, "prefix", runs=2)
    assert "times sooner" in report.table()
    prefixes = [prompt[:4096] for prompt in prompts]
    assert prefixes[::2] == prefixes[1::2]
    assert (len(set(prefixes)), len(set(prompts)), {len(prompt) for prompt in prompts}) == (3, 6, {4112})


def test_stall_sends_its_late_prompt_when_32_streams_are_decoding():
    decoding, seen_by_late = [], []

    async def complete(request, body):
        if len(body["prompt"]) == 7680:
            seen_by_late.append(len(decoding))
            await asyncio.sleep(0.2)
            response = await answer(request, body)
            await asyncio.sleep(0.1)
            while decoding:
                decoding.pop().set()
            return response
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        token = b'data: {"choices": [{"text": "a"}]}\n\n'
        await response.write(token)
        await asyncio.sleep(0.1)
        decoding.append(may_end := asyncio.Event())
        await response.write(token)
        await may_end.wait()
        return await finish(response, body)

    report = bench(complete, "stall")
    assert report.errors() == []
    assert seen_by_late == [32, 32]
    assert report.workloads[0].median >= 200
    assert "ms longest gap" in report.table()


def test_stall_does_not_wait_for_streams_that_came_in_one_piece():
    assert "a stream ended before" in bench(answer, "stall").workloads[0].error
