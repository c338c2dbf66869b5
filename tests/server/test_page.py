"""The page at /: its files over HTTP, and then the whole of it in Chromium."""

import json
import re
import shutil
from importlib.resources import files

import pytest

from tests.support.scripted_chat import event
from tests.support.server_process import ServerProcess, eventually

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; **bold**'
QUIET_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def test_every_file_is_served_without_the_key_and_under_a_policy(server):
    for file in files("octavo.server").joinpath("static").iterdir():
        connection = server.send(
            "/" if file.name == "index.html" else f"/static/{file.name}", None, {"Authorization": ""}
        )
        response = connection.getresponse()
        assert (response.status, response.read()) == (200, file.read_bytes())
        assert response.getheader("Content-Security-Policy").startswith("default-src 'none'")
        connection.close()
    for path in ("/static/page.py", "/static/../page.py", "/static/..%2Fpage.py"):
        assert server.fetch(path)[0] == 404


@pytest.fixture(scope="module")
def prefixed(smollm):
    flags = ["--root-path", "/llm", "--max-model-len", "1K", "--override-generation-config.temperature", "0"]
    with ServerProcess(smollm, *flags, key="sesame") as process:
        yield process.ready()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET_FLAGS)


@pytest.fixture
def page(browser, prefixed):
    """Unlocked. It may raise no error, break no policy and ask for nothing outside its prefix."""
    page, faults, home = browser.new_page(), [], f"{prefixed.url}/llm/"
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
    page.goto(home)
    unlock(page, "sesame")
    yield page
    page.close()
    assert faults == []


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def shown(page, selector, pattern):
    page.locator(selector, has_text=re.compile(pattern)).last.wait_for()


@pytest.mark.full
def test_a_chat_streams_and_remembers(page, prefixed):
    question = "What is the capital of France?"
    expected = prefixed.chat(question)
    answer = expected["choices"][0]["message"]["content"]
    send(page, question)
    shown(page, "article:not([aria-busy]) .speed", rf"^{expected['usage']['completion_tokens']} tokens · .* tokens/s$")
    assert page.locator(".answer").text_content() == answer
    with page.expect_request("**/chat/completions") as asked:
        send(page, "And of Italy?")
    said = [message["content"] for message in asked.value.post_data_json["messages"]]
    assert said == [question, answer, "And of Italy?"]


@pytest.mark.full
def test_the_plots_follow_an_answer_and_stop_ends_it(page, prefixed):
    def lengthen(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"ignore_eos": True}))

    aborted = prefixed.metric("request_success_total", finished_reason="abort")
    page.route("**/chat/completions", lengthen)
    send(page, "Write a long story.")
    shown(page, "#throughput b", "^[1-9]")
    shown(page, "#queue .detail", "^1 running")
    heights = re.findall(r",([\d.]+)", page.locator("#cache .line").get_attribute("d"))
    assert min(map(float, heights)) < 100
    page.get_by_role("button", name="Stop").click()
    shown(page, ".speed", "stopped$")
    eventually(lambda: prefixed.metric("request_success_total", finished_reason="abort") == aborted + 1)
    shown(page, "#queue .detail", "^0 running")
    assert "/static/plots.js" in prefixed.log and "?plots" not in prefixed.log


@pytest.mark.full
def test_reasoning_is_folded_and_markup_stays_text(page):
    stream = event({"reasoning": MARKUP}) + event({"content": MARKUP}, "stop") + "data: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=stream, content_type="text/event-stream"))
    page.set_viewport_size({"width": 360, "height": 640})
    send(page, MARKUP + "w" * 200)
    shown(page, ".answer", "bold")
    assert page.locator(".reasoning").is_hidden()
    page.get_by_text("Reasoning").click()
    assert [page.locator(part).inner_text() for part in (".reasoning", ".answer")] == [MARKUP, MARKUP]
    assert (page.locator("article p *").count(), page.title()) == (0, "Octavo")
    assert page.evaluate("[document.documentElement, scroller].map(box => box.scrollWidth)") == [360, 360]


@pytest.mark.full
def test_each_failure_is_a_sentence_and_gives_the_message_back(page):
    send(page, "word " * 2000)
    shown(page, "#problem", "does not fit")
    assert (page.get_by_label("Message").input_value(), page.locator("article").count()) == ("word " * 2000, 0)
    page.route("**/chat/completions", lambda route: route.abort())
    send(page, "Hello")
    shown(page, "#problem", "cannot be reached")
    page.reload()
    unlock(page, "wrong ключ")
    shown(page, "#problem", "does not accept that key")
