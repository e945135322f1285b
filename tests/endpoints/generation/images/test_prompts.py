"""From each protocol's body to the engine's request, for a model with Pixtral's layout and no workers."""

import asyncio
import base64
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from PIL import Image

from endpoints.anthropic.protocol import Messages
from endpoints.generation.context import AppContext
from endpoints.generation.images.decoding import ImageFile
from endpoints.generation.images.loading import ImageLoader
from endpoints.generation.parameters import ChatParameters
from endpoints.generation.preparation import count_chat_tokens, prepare_chat
from endpoints.generation.request import GenerationRequest, use_callers_names
from endpoints.http.body import validate
from endpoints.http.context import HttpOptions
from endpoints.http.errors import ApiError
from endpoints.openai.responses.protocol import Responses
from endpoints.openai.responses.store import ResponseStore
from loaders.models.vision.pixtral import PixtralVision
from loaders.settings.limits import LimitSettings
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text
from tests.support.pictures import data_url, declaring, plain, saved

_PARTS = "{% for p in m.content %}{{ '<[IMG]>' if p.type == 'image' else p.text }}{% endfor %}"
_CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
_TURNS = "{{ tools or '' }}{% for m in messages %}{{ m.role }}:CONTENT" + _CALLS + ";{% endfor %}"
TEMPLATES = {
    # As Mistral's and Gemma 4's, it shows only a user's images.
    "user_parts": _TURNS.replace(
        "CONTENT",
        "{% if m.content is string or m.role != 'user' %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}",
    ),
    # As Idefics3's, it writes nothing for a string.
    "only_parts": _TURNS.replace("CONTENT", _PARTS),
}
RED, BLUE = plain("red", (32, 16)), plain("blue", (16, 32))
WIDE, TALL = "<[IMG][IMG][IMG_END]>", "<[IMG][IMG_BREAK][IMG][IMG_END]>"
CALLED = 'assistant:<tool_call>{"name": "f", "arguments": {}}</tool_call>;'


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def image(content, **fields):
    url = content if isinstance(content, str) else data_url(content)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def chat(*messages, **fields):
    return GenerationRequest({"messages": list(messages), **fields})


def as_chat(shown, returned):
    call = {"id": "1", "function": {"name": "f"}}
    result = {"role": "tool", "tool_call_id": "1", "content": [text("c"), image(returned)]}
    return chat(user(text("a"), image(shown), text("b")), {"role": "assistant", "tool_calls": [call]}, result)


def as_responses(shown, returned):
    shown, returned = ({"type": "input_image", "image_url": data_url(file)} for file in (shown, returned))
    items = [
        user(text("a"), shown, text("b")),
        {"type": "function_call", "call_id": "1", "name": "f"},
        {"type": "function_call_output", "call_id": "1", "output": [text("c"), returned]},
    ]
    return Responses(ResponseStore(), "", LimitSettings()).to_request({"input": items})


def block(file):
    return {"type": "image", "source": {"type": "base64", "data": base64.b64encode(file).decode()}}


def as_messages(shown, returned):
    messages = [
        user(text("a"), text(""), block(shown), text("b")),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f"}]},
        user({"type": "tool_result", "tool_use_id": "1", "content": [text("c"), block(returned)]}),
    ]
    return Messages().to_request({"messages": messages})


class Server:
    def __init__(self, folder, tokenizer, template="user_parts", *, vision=True, settings=None, **limits):
        self.context = AppContext(HttpOptions(limits=LimitSettings(**limits)), None, None, folder)
        settings = ModelSettings(model_name="m", prompt_template=template, **settings or {})
        text = load_model_text(open_source(folder), settings, folder.parent / "templates", tokenizer)
        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 8}
        config = {"vision_config": tower, "image_token_index": tokenizer.token_id("[IMG]")}
        self.model = SimpleNamespace(
            id="m",
            plan=SimpleNamespace(spec=SimpleNamespace(loras=())),
            text=text,
            settings=settings,
            vocab_size=len(tokenizer.pieces),
            max_seq_len=2048,
            vision=PixtralVision.read(config, {}, 8) if vision else None,
        )

    async def prepare(self, request, loader):
        try:
            parameters = validate(ChatParameters, request.fields)
            images = await loader.open(parameters.messages, self.model)
            group = prepare_chat(parameters, self.model, self.context.options.limits, None, images)
            if images:
                await loader.attach(images, group)
        except ApiError as error:
            use_callers_names(error, request.names)
            raise
        counted = count_chat_tokens(
            parameters, self.model, await loader.open(parameters.messages, self.model)
        )
        assert counted == len(group.requests[-1].prompt)
        return group.requests[-1]

    def send(self, request, caller=""):
        with ImageLoader(self.context, caller) as loader:
            return asyncio.run(self.prepare(request, loader))

    def shown(self, request):
        return b"".join(map(self.model.text.tokenizer.piece, request.prompt)).decode()

    def refusal(self, request):
        with pytest.raises(ApiError) as raised:
            self.send(request)
        return raised.value


@pytest.fixture(scope="module")
def start(tool_folder, tokenizer):
    for name, source in TEMPLATES.items():
        (tool_folder.parent / "templates" / f"{name}.jinja").write_text(source)
    return lambda *arguments, **options: Server(tool_folder, tokenizer, *arguments, **options)


@pytest.fixture
def decoded(monkeypatch):
    files, decode = [], ImageFile.decode
    monkeypatch.setattr(ImageFile, "decode", lambda file: files.append(file.content) or decode(file))
    return files


def colours(request):
    return [tuple(span.image.pixels[:3]) for span in request.images]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("protocol", [as_chat, as_responses, as_messages])
def test_every_protocol_puts_images_in_messages_and_results_in_their_places(start, template, protocol):
    request = (server := start(template)).send(protocol(RED, BLUE))
    assert server.shown(request).endswith(f"user:a{WIDE}b;{CALLED}tool:c{TALL};")
    assert colours(request) == [(255, 0, 0), (0, 0, 255)]
    assert [span.stop - span.start for span in request.images] == [2, 3]


def test_images_follow_results_that_are_put_in_the_order_of_their_calls(start):
    calls = [{"id": name, "function": {"name": "f"}} for name in "12"]
    results = [
        {"role": "tool", "tool_call_id": name, "content": [image(file)]}
        for name, file in (("2", RED), ("1", BLUE))
    ]
    request = start().send(chat(user(image(RED)), {"role": "assistant", "tool_calls": calls}, *results, n=2))
    assert colours(request) == [(255, 0, 0), (0, 0, 255), (255, 0, 0)]


def test_a_typed_placeholder_stays_text(start):
    question = chat(user(text("[IMG][IM"), text("G]"), image(RED), text("[IMG_END]")))
    request = (server := start()).send(question)
    assert server.shown(request).endswith(f"user:[IMG][IMG]{WIDE}[IMG_END];")
    assert request.prompt.count(server.model.vision.image_token_id) == 2
    assert "parse_control_tokens" in str(start(settings={"parse_control_tokens": True}).refusal(question))


def test_low_detail_takes_fewer_tokens(start):
    large = plain(size=(400, 400))
    request = start().send(chat(user(image(large, detail="low"), image(large, detail="high"))))
    assert [span.image.size for span in request.images] == [(256, 256), (400, 400)]


def test_data_urls_as_clients_write_them(start):
    content = saved(Image.linear_gradient("L").resize((16, 16)), "JPEG") + b"\xff"
    encoded = base64.b64encode(content).decode()
    assert "/" in encoded
    parts = [
        image(content),
        image(f"DATA:image/png;charset=utf-8;BASE64,{base64.encodebytes(content).decode()}"),
        image(f"data:;base64,{base64.urlsafe_b64encode(content).decode().rstrip('=')}"),
        image(f"data:image/jpeg;base64,{quote(encoded, safe='')}"),
        image(f"data:image/jpeg,{quote(content)}"),
        {"type": "image_url", "image_url": data_url(content)},
        {"type": "input_image", "image_url": data_url(content), "detail": "auto"},
    ]
    hashes = [span.image.content_hash for span in start().send(chat(user(*parts))).images]
    assert hashes == hashes[:1] * len(parts)


@pytest.mark.parametrize(
    ("protocol", "shown", "returned"),
    [
        (as_chat, "messages[0].content[1]", "messages[2].content[1]"),
        (as_responses, "input[0].content[1]", "input[2].output[1]"),
        (as_messages, "messages[0].content[2]", "messages[2].content[0].content[1]"),
    ],
)
def test_an_error_names_the_callers_own_field(start, protocol, shown, returned):
    for request, param in ((protocol(b"text", RED), shown), (protocol(RED, BLUE[:-30]), returned)):
        error = start().refusal(request)
        assert (error.param, error.code, str(error).split()[0]) == (param, "invalid_image", param)


def test_a_model_without_vision_names_the_key_unless_an_agent_could_not_go_on(start):
    server = start(vision=False)
    question = Messages().to_request({"messages": [user(block(RED))]})
    for request in (as_chat(RED, BLUE), as_responses(RED, BLUE), question):
        assert "`vision: true`" in str(server.refusal(request))
    assert "tool:c\n\n[image omitted" in server.shown(server.send(as_messages(RED, BLUE)))


@pytest.mark.parametrize(
    ("parts", "options", "cause"),
    [
        ([image(RED)] * 3, {"max_images": 2}, "messages has 3 images: limits.max_images"),
        ([image(RED), image(declaring(2000, 2000))], {"max_image_megapixels": 3}, "2000 x 2000 pixels"),
        ([image(RED), image(declaring(2000, 2000))], {}, "maximum context length is 2048"),
        ([image(RED)], {"max_image_memory_mib": 0.001}, "limits.max_image_memory_mib"),
        ([image(RED)], {"template": "chatml"}, "chatml does not write [IMG]"),
        ([image("https://images.test/a.png")], {}, "network.fetch_image_urls is off"),
        ([image("file:///a.png")], {}, "Send data:image/png;base64"),
        ([image("data:image/png;base64,A")], {}, "not valid base64"),
        ([image(RED, detail="fine")], {}, "one of auto, low, high, original"),
        ([{"type": "image_url"}], {}, "needs a string as its `image_url.url`"),
    ],
)
def test_a_request_is_refused_before_any_image_is_decoded(start, decoded, parts, options, cause):
    error = start(**options).refusal(chat(user(*parts)))
    assert cause in str(error)
    assert (error.status, decoded) == (400, [])


def test_a_later_turn_of_the_same_key_decodes_only_its_new_images(start, decoded):
    server = start()
    server.send(chat(user(image(RED), image(RED))), "ann")
    server.send(chat(user(image(RED), image(BLUE))), "ann")
    server.send(chat(user(image(RED))), "bo")
    assert decoded == [RED, BLUE, RED]


def test_the_pixels_of_unanswered_requests_share_a_limit(start):
    server, question = start(max_image_memory_mib=0.002), chat(user(image(RED)))
    with ImageLoader(server.context, "") as loader:
        asyncio.run(server.prepare(question, loader))
        assert server.refusal(question).status == 429
    assert colours(server.send(question)) == [(255, 0, 0)]
