"""Images from OpenAI's and Anthropic's clients, the status page and `gpuloom chat`, to a real daemon."""

import base64
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import psutil
import pytest
from playwright.sync_api import expect

from tests.support.commands import call_command
from tests.support.daemon import running_daemon
from tests.support.page import button, enter, open_tab, running_browser, take_screenshots
from tests.support.pictures import data_url, declaring, saved
from tests.support.vision import draw, save_vision_model

pytestmark = pytest.mark.slow

FIRST, SECOND = (saved(draw(seed, 160, 96)) for seed in (1, 2))
QUESTION = {"type": "text", "text": "What is this?"}
GREEDY = {"temperature": 0, "max_tokens": 6}
PASTE = """(box, url) => {
    const bytes = Uint8Array.from(atob(url.split(",")[1]), (character) => character.charCodeAt(0));
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([bytes], "pasted.png", { type: "image/png" }));
    box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    model = {"model_name": save_vision_model(folder / "model", "qwen3_vl"), "max_seq_len": 1024}
    config = {
        "models": [model | {"id": "eyes", "vision": True, "max_image_tokens": 256}, model | {"id": "blind"}]
    }
    config["network"] = {"fetch_image_urls": True, "allowed_image_networks": ["127.0.0.1"]}
    with running_daemon(folder, config) as daemon:
        yield daemon


def part(content):
    return {
        "type": "image_url",
        "image_url": {"url": content if isinstance(content, str) else data_url(content)},
    }


def ask(daemon, content, model="eyes"):
    messages = [{"role": "user", "content": [part(content), QUESTION]}]
    return daemon.client().chat.completions.create(model=model, messages=messages, **GREEDY)


def test_every_protocol_gives_the_same_answer_and_count(daemon):
    reply, other = ask(daemon, FIRST), ask(daemon, SECOND)
    expected = (reply.choices[0].message.content, reply.usage.prompt_tokens)
    assert other.choices[0].message.content != expected[0]

    content = [{"type": "input_image", "image_url": data_url(FIRST)}, QUESTION | {"type": "input_text"}]
    options = {"model": "eyes", "temperature": 0, "max_output_tokens": 6}
    response = daemon.client().responses.create(input=[{"role": "user", "content": content}], **options)
    assert (response.output_text, response.usage.input_tokens) == expected
    later = daemon.client().responses.create(input="And?", previous_response_id=response.id, **options)
    assert later.usage.input_tokens > expected[1]
    assert later.usage.input_tokens_details.cached_tokens >= expected[1] // 16 * 16 > 0

    client = anthropic.Anthropic(base_url=daemon.url, api_key=daemon.api_key, max_retries=0)
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FIRST).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, QUESTION]}]
    message = client.messages.create(model="eyes", messages=messages, max_tokens=6, extra_body=GREEDY)
    usage = message.usage
    assert (message.content[0].text, usage.input_tokens + usage.cache_read_input_tokens) == expected
    assert client.messages.count_tokens(model="eyes", messages=messages).input_tokens == expected[1]

    def encoded(*parts):
        return daemon.request(
            "/v1/token/encode", {"model": "eyes", "text": [{"role": "user", "content": parts}]}
        )

    assert encoded(part(FIRST), QUESTION)["length"] - encoded(QUESTION)["length"] >= 10 * 6


def test_a_url_reads_like_its_file(daemon, tmp_path):
    """The URL has the address of this test's own server, so no name is resolved."""
    (tmp_path / "a.png").write_bytes(FIRST)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        fetched = ask(daemon, f"http://127.0.0.1:{server.server_port}/a.png")
        server.shutdown()
    assert fetched.choices[0].message == ask(daemon, FIRST).choices[0].message


def test_the_models_say_whether_they_read_images(daemon):
    cards = {card.id: card for card in daemon.client().models.list()}
    assert cards["eyes"].architecture["input_modalities"] == ["text", "image"]
    assert [cards[name].capabilities["vision"] for name in ("eyes", "blind")] == [True, False]
    assert daemon.request("/v1/model?model_name=eyes")["parameters"]["use_vision"]
    with pytest.raises(openai.BadRequestError, match="`vision: true`"):
        ask(daemon, FIRST, "blind")


def test_bad_files_get_a_400_under_a_cap_on_memory(daemon):
    process = psutil.Process(daemon.process.pid)
    uncapped = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 2**27, uncapped[1]))
    try:
        for content, cause in [
            *(
                (declaring(60_000, 60_000, kind), "max_image_megapixels")
                for kind in ("PNG", "JPEG", "GIF", "BMP")
            ),
            (declaring(12_000, 12_000), "12000 x 12000 pixels"),
            (declaring(11_000, 11_000), "too large for the server's free memory"),
            (FIRST[: len(FIRST) // 2], "damaged or incomplete"),
            (b"<html>Not found</html>", "is not a PNG"),
        ]:
            with pytest.raises(openai.BadRequestError) as raised:
                ask(daemon, content)
            assert (raised.value.param, cause in raised.value.body["message"]) == (
                "messages[0].content[0]",
                True,
            )
        assert ask(daemon, saved(draw(3, 160, 96))).usage.completion_tokens
    finally:
        process.rlimit(psutil.RLIMIT_DATA, uncapped)
    assert "Warning" not in daemon.log()


def test_the_command_sends_its_images_with_the_first_message(daemon):
    folder = daemon.log_file.parent
    (folder / "a.png").write_bytes(FIRST)
    done = call_command(
        folder, "chat", "--model", "eyes", "--max-tokens", 2, "--image", "a.png", typed="Hi\nAnd?"
    )
    assert done.returncode == 0
    for name, cause in (("a.png", "`vision: true`"), ("b.png", "b.png cannot be read")):
        assert cause in call_command(folder, "chat", "--model", "blind", "--image", name, typed="Hi").stderr


def test_the_page_attaches_and_pastes_images(daemon):
    with running_browser() as browser, open_tab(browser) as page:
        sent = []

        def shorten(route):
            sent.append(route.request.post_data_json)
            route.continue_(post_data=sent[-1] | {"regex_pattern": "Some ellipses"})

        page.route("**/v1/chat/completions", shorten)
        page.goto(daemon.url)
        enter(page, "Admin key", daemon.admin_key)
        page.get_by_label("Chat model").select_option("eyes")
        with page.expect_file_chooser() as chooser:
            button(page, "Attach image").click()
        chooser.value.set_files(
            [{"name": f"{name}.png", "mimeType": "image/png", "buffer": FIRST} for name in "ab"]
        )
        button(page, "Remove b.png").click()
        page.get_by_label("Message", exact=True).evaluate(PASTE, data_url(SECOND))
        expect(page.locator("#chat-images img")).to_have_count(2)
        enter(page, "Message", QUESTION["text"])
        expect(page.locator(".answer")).to_have_text("Some ellipses")
        assert sent[0]["messages"] == [{"role": "user", "content": [part(FIRST), part(SECOND), QUESTION]}]
        expect(page.locator("#chat-log img").last).to_have_js_property("naturalWidth", 160)

        page.get_by_label("Chat model").select_option("blind")
        expect(button(page, "Attach image")).to_be_hidden()
        page.get_by_label("Message", exact=True).evaluate(PASTE, data_url(FIRST))
        expect(page.locator("#chat-images img")).to_have_count(1)
        button(page, "Send").click()
        expect(page.locator("#chat-error")).to_contain_text("vision: true")
        expect(page.locator("#chat-images img")).to_have_count(1)
        page.get_by_label("Chat model").select_option("eyes")
        take_screenshots(page, "images")
