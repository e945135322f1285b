"""Observes a real daemon that starts from a release's stored files, over HTTP and through the commands."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.released.facts import json_fields, read_inputs
from tests.support.adapters import save_adapter
from tests.support.daemon import FORKING_GPULOOM, GPULOOM, checkout_environment, free_port, running_command
from tests.support.embeddings import make_encoder
from tests.support.fork_server import FOLDER_VARIABLE
from tests.support.hub import hub_environment, running_hub

ADMIN_KEY = "1e5"  # as in files/server/api_tokens.yml
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
COMPLETION = {**GREEDY, "prompt": "one two one two"}
CHAT = {**GREEDY, "messages": MESSAGES}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
FUNCTION = {"name": "ping", "parameters": {"type": "object", "properties": {}}}
CALL = {**CHAT, "max_tokens": 200, "ignore_eos": False, "reasoning_budget_tokens": 1}
TOOL_CALL = {
    **CALL,
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}
KOBOLD = {"prompt": "Hello", "max_length": 4, "genkey": "mine", "use_default_badwordsids": True}
TINY = {"model_name": "tiny"}

# Each is (method and path, body, what sets the request apart). They are sent in order, with the admin key.
READING_REQUESTS = [
    ("POST /v1/completions", {**COMPLETION, "logprobs": 0, "echo": True}, ""),
    ("POST /v1/completions", {**COMPLETION, **STREAMED, "logprobs": 0}, "streamed"),
    ("POST /v1/completions", {**COMPLETION, "ignore_eos": False, "regex_pattern": "a"}, "end token"),
    ("POST /v1/completions", {**CALL, "prompt": "a", "regex_pattern": "ab", "stop": "b"}, "stop string"),
    ("POST /v1/chat/completions", {**CHAT, "logprobs": True, "top_logprobs": 2}, ""),
    ("POST /v1/chat/completions", {**CHAT, **STREAMED, "logprobs": True, "top_logprobs": 2}, "streamed"),
    ("POST /v1/chat/completions", {**CHAT, "response_prefix": "<think>"}, "reasoning"),
    ("POST /v1/chat/completions", {**CHAT, **STREAMED, "response_prefix": "<think>"}, "reasoning, streamed"),
    ("POST /v1/chat/completions", TOOL_CALL, "tool call"),
    ("POST /v1/chat/completions", {**TOOL_CALL, "stream": True}, "tool call, streamed"),
    (
        "POST /v1/chat/completions",
        {**CALL, "functions": [FUNCTION], "function_call": {"name": "ping"}},
        "function call",
    ),
    ("POST /v1/embeddings", {"input": ["short", "long" * 24 + " text" * 20]}, ""),
    ("POST /v1/embeddings", {"input": "text", "model": "tiny", "encoding_format": "base64"}, "pooled"),
    ("POST /v1/completions", {**COMPLETION, "top_p": 2}, "invalid value"),
    ("POST /v1/completions", GREEDY, "missing field"),
    ("POST /v1/completions", {**COMPLETION, "mirostat_mode": 2}, "unsupported field"),
    ("POST /v1/completions", {**COMPLETION, "prompt": [5] * 3000}, "long prompt"),
    ("POST /v1/completions", {**COMPLETION, "n": 500}, "over a limit"),
    ("POST /v1/completions", {**COMPLETION, "model": "absent"}, "unknown model"),
    ("POST /v1/token/encode", {**TINY, "text": "Hello"}, ""),
    ("POST /v1/token/decode", {**TINY, "tokens": [400]}, ""),
    ("POST /v1/model/plan", TINY, ""),
    ("POST /api/v1/generate", KOBOLD, ""),
    ("POST /api/latest/generate", KOBOLD, ""),
    ("POST /api/extra/generate/stream", KOBOLD, ""),
    ("POST /api/extra/generate/check", {"genkey": "mine"}, ""),
    ("POST /api/extra/abort", {"genkey": "mine"}, ""),
    ("POST /api/extra/tokencount", {"prompt": "Hello"}, ""),
    ("PUT /api/v1/config/soft_prompt", {"value": ""}, ""),
]
CHANGING_REQUESTS = [
    ("POST /v1/config/reload", None, ""),
    ("POST /v1/download", {"repo_id": "owner/pickled"}, ""),
    ("POST /v1/sampling/override/switch", {"overrides": {"top_k": {"override": 5}}}, ""),
    ("POST /v1/sampling/override/unload", None, ""),
    ("POST /v1/template/switch", {**TINY, "prompt_template_name": "chatml"}, ""),
    ("POST /v1/template/unload", TINY, ""),
    ("POST /v1/chat/completions", CHAT, "no template"),
    ("POST /v1/lora/load", {**TINY, "loras": [{"name": "style"}, {"name": "absent"}]}, ""),
    ("POST /v1/lora/unload", TINY, ""),
    ("POST /v1/model/load", {"name": "tiny", "keep_others": True}, ""),
    ("POST /v1/model/embedding/load", {"embedding_model_name": "encoder"}, ""),
    ("POST /v1/model/embedding/unload", None, ""),
    ("POST /v1/model/unload", TINY, ""),
    ("GET /v1/model", None, "nothing loaded"),
    ("POST /v1/model/load", {**TINY, "tensor_parallel_size": 1, "replicas": 1, "other": 1}, "with progress"),
]


class Server:
    def __init__(self, release, folder, daemon, client):
        self.release, self.folder, self.daemon, self.client = release, folder, daemon, client

    def call(self, path, body=None):
        reply = self.client.get(path) if body is None else self.client.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def command(self, *arguments):
        environment = {**checkout_environment(), "GPULOOM_NETWORK_PORT": str(self.client.base_url.port)}
        ended = subprocess.run([*GPULOOM, *arguments], cwd=self.folder, env=environment, capture_output=True)
        assert ended.stdout, ended.stderr
        return json.loads(ended.stdout)


@contextmanager
def running_server(release, folder, tiny_folder):
    shutil.copytree(release / "files/server", folder, dirs_exist_ok=True)
    (folder / "api_tokens.yml").chmod(0o600)
    for name in ("tiny", "draft"):
        shutil.copytree(tiny_folder, folder / "models" / name, dirs_exist_ok=True)
    save_adapter(tiny_folder, folder / "loras/style", seed=0)
    make_encoder(folder / "models/encoder", max_tokens=32)
    port = free_port()
    with running_hub() as hub:
        environment = checkout_environment() | hub_environment(hub, folder / "hub") | {"OMP_NUM_THREADS": "1"}
        gpuloom = FORKING_GPULOOM if FOLDER_VARIABLE in os.environ else GPULOOM
        command = [*gpuloom, "serve", "--host", "127.0.0.1", "--port", str(port)]
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        with (
            running_command(command, folder, port=port, environment=environment) as daemon,
            httpx.Client(base_url=daemon.url, headers=headers, timeout=300, trust_env=False) as client,
        ):
            daemon.wait_ready()
            yield Server(release, folder, daemon, client)


def _schema_fields(subject, schema, components, path=()):
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    for choice in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield subject, ".".join(path[:-1]) or "body", f"{path[-1]}={choice}"
    for part in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")):
        if part:
            yield from _schema_fields(subject, part, components, path)
    for name, field in schema.get("properties", {}).items():
        yield subject, ".".join(path) or "body", name
        yield from _schema_fields(subject, field, components, (*path, name))


def observe_requests(server):
    document = server.call("/openapi.json")
    components = document.get("components", {}).get("schemas", {})
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield "routes", method.upper(), path
            subject = f"{method.upper()} {path}"
            for parameter in operation.get("parameters", ()):
                yield subject, parameter["in"], parameter["name"]
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from _schema_fields(subject, content["schema"], components)

    # The schemas show one spelling of each field. Unknown fields are ignored, so another spelling is
    # known if a request that is otherwise valid is refused for an invalid value under it.
    samplers_on = {"dry_multiplier": 0.8, "dynatemp_high": 2}
    valid_bodies = {
        "/v1/completions": {"model": "tiny", "prompt": "a", "max_length": 1, **samplers_on},
        "/v1/chat/completions": CHAT,
        "/v1/token/encode": {"text": "a"},
    }
    for path, spellings in read_inputs(server.release)["other spellings"].items():
        server.call(path, {**valid_bodies[path], "unknown_field": [[{}]]})
        for name in spellings:
            if server.client.post(path, json={**valid_bodies[path], name: [[{}]]}).status_code == 400:
                yield f"POST {path}", "other spellings", name


def observe_stored_files(server):
    """Record the values that the daemon read from the keys file, tabby_config.yml, presets and templates."""
    for key in read_inputs(server.release)["keys"]:
        for header in ("x-api-key", "x-admin-key", "Authorization"):
            headers = {header: f"Bearer {key}" if header == "Authorization" else key}
            for path in ("/v1/models", "/v1/status"):
                if httpx.get(server.daemon.url + path, headers=headers, trust_env=False).status_code == 200:
                    yield "api_tokens.yml", key, f"opens {path} in {header}"

    plan = server.call("/v1/status")["models"][0]["plan"]
    for key in ("max_seq_len", "max_batch_size", "chunk_size", "draft_tokens"):
        yield "tabby_config.yml", "values", f"{key}={plan[key]}"

    yield "presets", "at start-up", server.call("/v1/sampling/overrides")["selected_preset"]
    for name in read_inputs(server.release)["presets"]:
        server.call("/v1/sampling/override/switch", {"preset": name})
        for field, override in server.call("/v1/sampling/overrides")["overrides"].items():
            yield from (("presets", name, f"{field}.{key}={value}") for key, value in override.items())
    server.call("/v1/sampling/override/switch", {"preset": "house"})

    for name in read_inputs(server.release)["templates"]:
        server.call("/v1/template/switch", {**TINY, "name": name})
        tokens = server.call("/v1/token/encode", {**TINY, "text": MESSAGES})["tokens"]
        text = server.call("/v1/token/decode", {**TINY, "tokens": tokens})["text"]
        yield "templates", name, json.dumps(text)


def _reply_facts(server, route, body, variant):
    subject = f"{route} ({variant})" if variant else route
    reply = server.client.request(*route.split(), json=body)
    media_type = reply.headers.get("content-type", "").partition(";")[0]
    yield subject, "HTTP", f"{reply.status_code} {media_type}"
    if media_type == "application/json":
        yield from json_fields(subject, reply.json())
    elif media_type == "text/event-stream":
        for line in reply.text.split("\n"):
            if line.startswith("data: {"):
                yield from json_fields(subject, json.loads(line.removeprefix("data: ")))
            elif line.startswith(("data: ", "event: ")):
                yield subject, "HTTP", line.strip()


def observe_replies(server):
    for request in READING_REQUESTS:
        yield from _reply_facts(server, *request)
    for path in read_inputs(server.release)["GET routes"]:
        yield from _reply_facts(server, f"GET {path}", None, "")


def observe_metrics(server):
    server.call("/v1/completions", COMPLETION)
    for family in text_string_to_metric_families(server.client.get("/metrics").text):
        yield family.name, "type", family.type
        for sample in family.samples:
            yield family.name, "series", sample.name
            for label, value in sample.labels.items():
                is_enumerated = label in ("state", "cause", "outcome")
                yield family.name, "labels", f"{label}={value}" if is_enumerated else label


def observe_command_output(server):
    for arguments in ("status --json", "plan --json", "bench --json --runs 1 --workload single"):
        yield from json_fields(f"gpuloom {arguments}", server.command(*arguments.split()))
    # Which checks run, and what they find, depends on the machine.
    report = server.command("doctor", "--json")
    for finding in report["findings"]:
        if finding["check"] in ("config", "keys", "port", "models", "plan"):
            yield from json_fields("gpuloom doctor --json", {**report, "findings": [finding]})


def observe_admin_replies(server):
    for request in CHANGING_REQUESTS:
        yield from _reply_facts(server, *request)


# One daemon serves them all, in this order, because the last unloads the models.
OBSERVERS = {
    "requests": observe_requests,
    "replies": observe_replies,
    "metrics": observe_metrics,
    "command_output": observe_command_output,
    "stored_files": observe_stored_files,
    "admin_replies": observe_admin_replies,
}
