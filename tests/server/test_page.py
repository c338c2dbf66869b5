"""The page at /: its files over HTTP, and then the whole of it in Chromium."""

import base64
import io
import json
import re
import shutil
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import pytest
from PIL import Image

from tests.support.picture_files import data_url, noise, saved
from tests.support.scripted_chat import event
from tests.support.server_process import ServerProcess, eventually

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; **bold**'
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
DOCUMENT = r"""## Plan

1. **Bold** and `a < b`, for $5 or $10
2. [A link](https://example.invalid/a)

| a | b |
|---|--:|
| x<br>y | $\frac{1}{2}$ |

```python
def f(x):  # <b>
    return "$x$" * 200000000000000000000000000000000000000000000000000000000000000000000000000000000000000000
```

\[
\sum_{i=1}^n i
- \boxed{f'(\mathscr{L})}
\]
"""
HAND_OVER = """([kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
  const pasted = new ClipboardEvent(kind, { clipboardData: data });
  document.dispatchEvent(kind === "paste" ? pasted : new DragEvent(kind, { dataTransfer: data }));
}"""
QUIET_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def test_every_file_is_served_without_the_key_and_under_a_policy(server):
    folder = Path(str(files("octavo.server"))) / "static"
    for file in [*folder.glob("*.*"), *folder.glob("vendor/*.js")]:
        path = "/" if file.name == "index.html" else f"/static/{file.relative_to(folder)}"
        with closing(server.send(path, None, {"Authorization": ""})) as connection:
            response = connection.getresponse()
            assert (response.status, response.read()) == (200, file.read_bytes())
        assert response.getheader("Content-Security-Policy") == POLICY
        assert server.fetch(path, None, {"If-None-Match": response.getheader("ETag")}) == (304, "")
    for path in ("page.py", "../page.py", "..%2Fpage.py", "vendor/../../static/api.js", "absent.js"):
        assert server.fetch(f"/static/{path}")[0] == 404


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
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, faults, home = context.new_page(), [], f"{prefixed.url}/llm/"
    context.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
    page.goto(home)
    unlock(page, "sesame")
    page.locator("#model option").wait_for(state="attached")
    yield page
    context.close()
    assert faults == []


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def script(page, *answers):
    """Each request gets the next answer, which is text or a list of deltas. Returns the list of their bodies."""
    bodies, answers = [], iter(answers)

    def answer(route):
        bodies.append(route.request.post_data_json)
        deltas = [{"content": letter} for letter in one] if isinstance(one := next(answers), str) else one
        route.fulfill(body="".join(map(event, deltas)) + "data: [DONE]\n\n", content_type="text/event-stream")

    page.route("**/chat/completions", answer)
    return bodies


def offer(page, *cards):
    page.route("**/v1/models*", lambda route: route.fulfill(json={"data": cards}))
    page.reload()
    page.locator(f"#model option[value='{cards[0]['id']}']").wait_for(state="attached")


def answered(page, pattern):
    shown(page, "article:not([aria-busy]) .answer", pattern)


def said(body):
    return [message["content"] for message in body["messages"]]


def texts(page, selector):
    return [text.strip() for text in page.locator(selector).all_inner_texts()]


def shown(page, selector, pattern):
    page.locator(selector, has_text=re.compile(pattern)).last.wait_for()


@pytest.mark.full
def test_a_chat_streams_and_remembers(page, prefixed):
    question = "What is the capital of France?"
    expected = prefixed.chat(question)
    answer = expected["choices"][0]["message"]["content"]
    send(page, question)
    shown(page, "article:not([aria-busy]) .speed", rf"^{expected['usage']['completion_tokens']} tokens · .* tokens/s$")
    assert texts(page, ".answer") == [answer]
    page.reload()
    answered(page, "Paris")
    with page.expect_request("**/chat/completions") as asked:
        send(page, "And of Italy?")
    assert said(asked.value.post_data_json) == [question, answer, "And of Italy?"]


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
    assert "/static/plots.js" in prefixed.log and not re.search(r'\?(plots|page) HTTP/1.1" 200', prefixed.log)


@pytest.mark.full
def test_markdown_is_rendered_copied_and_fits_a_phone(page):
    script(page, [{"reasoning": "Let me *see*."}, *({"content": letter} for letter in DOCUMENT)])
    page.set_viewport_size({"width": 360, "height": 640})
    send(page, "w" * 200)
    answered(page, "Plan")
    parts = {"h2": ["Plan"], "strong": ["Bold"], "li code": ["a < b"], "td:first-child": ["x\ny"]}
    parts |= {".hljs-keyword": ["def", "return"], ".hljs-comment": ["# <b>"], "a[rel~=noreferrer]": ["A link"]}
    assert {part: texts(page, f".answer {part}") for part in parts} == parts
    assert [page.locator(f".answer {part}").count() for part in ("math", "td mfrac", ".apart math")] == [2, 1, 1]
    assert page.evaluate("[document.documentElement, scroller].map(box => box.scrollWidth)") == [360, 360]
    for button, expected in (("Copy the code", DOCUMENT.split("```")[1][7:-1]), ("Copy the answer", DOCUMENT.strip())):
        press(page, button)
        assert page.evaluate("navigator.clipboard.readText()") == expected
    assert page.locator(".reasoning").is_hidden()
    page.locator("summary").click()
    shown(page, ".reasoning em", "see")
    assert page.get_by_label("System prompt").is_hidden()
    press(page, "Settings")
    page.get_by_label("System prompt").wait_for()


@pytest.mark.full
def test_a_models_output_runs_nothing_and_loads_nothing(page):
    lines = [
        MARKUP,
        "<style>*{color:red}</style> <iframe src=/></iframe> <form id=composer><svg onload=alert(1)> <pre><b>",
        "![a](https://example.invalid/a.png) ![b](/llm/static/icon.svg) [c](javascript:alert(1)) [d](data:text/html,a)",
        r"$\href{javascript:alert(1)}{e}$ $\includegraphics{https://example.invalid/a}$ $a\label{f}\eqref{f}$",
        '```"><img src=x>\n<img src=x>\n```',
    ]
    script(page, "\n\n".join(lines), [{"content": ">" * 20_000 + " deep"}])
    send(page, MARKUP)
    answered(page, "bold")
    assert texts(page, ".question") == [MARKUP] and texts(page, ".answer p")[0] == MARKUP.replace("*", "").replace(
        "amp;", ""
    )
    assert page.locator(".answer :is(img, script, style, iframe, form, b, [id], [onload], [src])").count() == 0
    links = page.locator(".answer [href]:not(use)").evaluate_all("links => links.map(link => link.href)")
    assert links == ["https://example.invalid/a.png"] and page.title().endswith("Octavo")
    send(page, "Again")
    answered(page, "deep")


@pytest.mark.full
def test_retry_and_edit_keep_the_earlier_versions(page):
    bodies = script(page, "A1", "B1", "A2", "A3")
    for question, answer in (("a", "A1"), ("b", "B1")):
        send(page, question)
        answered(page, answer)
    page.get_by_role("button", name="Retry").first.click()
    answered(page, "A2")
    press(page, "Edit")
    page.get_by_label("The edited question").fill("c")
    press(page, "Ask again")
    answered(page, "A3")
    assert list(map(said, bodies)) == [["a"], ["a", "A1", "b"], ["a"], ["c"]]
    assert texts(page, ".question, .answer, .versions") == ["c", "A3", "3/3"]
    press(page, "The earlier version")
    press(page, "The earlier version")
    assert texts(page, ".question, .answer") == ["a", "A1", "b", "B1"]


@pytest.mark.full
def test_chats_keep_their_settings_and_can_be_found_deleted_and_restored(page):
    bodies = script(page, "Apples", "Pears")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Reasoning").select_option("off")
    page.get_by_label("Temperature").fill("7")
    send(page, "First")
    assert page.evaluate("document.activeElement.name") == "temperature" and not page.locator("article").count()
    page.get_by_label("Temperature").fill("0")
    send(page, "First")
    answered(page, "Apples")
    press(page, "New chat")
    page.locator("#welcome").wait_for()
    press(page, "Use the defaults")
    send(page, "Second")
    answered(page, "Pears")
    first, second = bodies
    assert (said(first), first["temperature"]) == (["Be brief.", "First"], 0)
    assert first["chat_template_kwargs"]["enable_thinking"] is False
    assert said(second) == ["Second"] and second.keys() == {"model", "messages", "stream", "stream_options"}

    (other := page.context.new_page()).goto(page.url)
    answered(other, "Pears")
    other.get_by_label("Search the chats").fill("apple")
    assert texts(other, "#chats a") == ["First"]
    other.get_by_role("link", name="First").click()
    answered(other, "Apples")
    assert other.get_by_label("System prompt").input_value() == "Be brief."
    press(other, "Delete the chat")
    page.get_by_role("link", name="First").wait_for(state="detached")
    press(other, "Undo")
    page.get_by_role("link", name="First").wait_for()


@pytest.mark.full
def test_the_picker_and_pictures_that_are_picked_pasted_and_dropped(page):
    reader = {"id": "org/reader", "state": "unloaded", "tasks": ["generate"], "input_modalities": ["text", "image"]}
    writer = {"id": "org/writer", "state": "loaded", "tasks": ["generate"], "input_modalities": ["text"]}
    offer(page, reader, writer, {"id": "embedder", "state": "loaded", "tasks": ["embed"]})
    bodies, small = script(page, "Seen"), saved(noise(40, 30))

    def hand_over(kind, data):
        page.evaluate(HAND_OVER, [kind, list(data)])

    assert texts(page, "#model option") == ["reader (unloaded)", "writer"]
    hand_over("paste", small)
    shown(page, "#problem", "takes no pictures")
    page.get_by_label("Model", exact=True).select_option("org/reader")
    hand_over("drop", b"not a picture")
    shown(page, "#problem", "a.png is not a picture")
    for kind in ("paste", "drop", "drop"):
        hand_over(kind, small)
    (exif := Image.Exif())[0x0112] = 6
    photo = saved(Image.new("RGB", (4096, 1024)), "JPEG", exif=exif)
    page.locator("#files").set_input_files({"name": "b.jpg", "mimeType": "image/jpeg", "buffer": photo})
    page.locator("#tray canvas").nth(3).wait_for()
    page.get_by_role("button", name="Remove the picture").first.click()
    send(page, "What is this?")
    answered(page, "Seen")
    *pictures, words = said(bodies[0])[0]
    *urls, scaled = (part["image_url"]["url"] for part in pictures)
    assert (bodies[0]["model"], urls, words["text"]) == ("org/reader", [data_url(small)] * 2, "What is this?")
    assert Image.open(io.BytesIO(base64.b64decode(scaled.partition(",")[2]))).size == (512, 2048)
    page.reload()
    page.locator("article canvas").nth(2).click()
    page.locator("#viewer canvas").wait_for()


@pytest.mark.full
def test_each_failure_is_a_sentence_and_gives_the_message_back(page):
    send(page, "word " * 2000)
    shown(page, "#problem", "does not fit")
    assert (page.get_by_label("Message").input_value(), page.locator("article").count()) == ("word " * 2000, 0)
    page.route("**/chat/completions", lambda route: route.abort())
    send(page, "Hello")
    shown(page, "#problem", "cannot be reached")
    page.evaluate("sessionStorage.clear()")
    page.reload()
    unlock(page, "wrong ключ")
    shown(page, "#problem", "does not accept that key")
