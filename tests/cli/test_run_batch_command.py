"""`octavo run-batch` as a real process, and its two files on their own."""

import json
import subprocess
import sys

import pytest

from octavo import LLM, OctavoError, SamplingParams
from octavo.cli.batch_input import open_batch
from octavo.cli.batch_output import open_results
from octavo.cli.main import main
from tests.support.server_process import eventually


def request(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


LINES = [request("a", prompt="Café\u2028鱻"), request("b", prompt="Two"), request("c", prompt="🦩")]
CLEAN = "\n".join(LINES) + "\n"


def command(source, target, model, *flags):
    return [sys.executable, "-m", "octavo", "run-batch", "-i", source, "-o", target, "--model", model, *flags]


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read(path, model="model"):
    with open_batch(path, model) as batch:
        return list(batch)


def fill(source, target, model="model"):
    """Resume, write the missing results, and return how many were there."""
    with open_batch(source, model) as batch, open_results(target, batch) as output:
        done = output.num_written
        for line in list(batch)[done:]:
            output.write(line, {"body": line.body}, None)
    return done


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text(CLEAN, encoding="utf-8")
    return path


def test_each_line_gets_its_answer_or_fails_alone(tiny_model, source, tmp_path):
    model, target, messages = tiny_model("llama"), tmp_path / "out.jsonl", [{"role": "user", "content": "Hi"}]
    lines = [
        request("text", prompt="Owls hunt", temperature=0, max_tokens=5),
        "",
        '{"custom_id": "torn", "url": ',
        request("hot", prompt="x", temperature=9),
        request("lost", "/v1/nothing"),
        request("streamed", prompt="x", stream=True),
        request("text", "/v1/chat/completions", messages=messages, temperature=0, max_tokens=5),
    ]
    piped = "\r\n".join(lines)
    run = subprocess.run(
        command("/dev/stdin", target, model, "--api-key", "k"), input=piped, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    text, *failures, chat = results(target)

    llm, params = LLM(model, max_model_len=256), SamplingParams(temperature=0, max_tokens=5)
    assert text["response"]["body"]["choices"][0]["text"] == llm.generate("Owls hunt", params)[0].outputs[0].text
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == llm.chat(messages, params)[0].outputs[0].text
    assert (text["error"], text["response"]["status_code"], chat["custom_id"]) == (None, 200, "text")
    reasons = ("not valid JSON", "temperature", "/v1/nothing", "cannot stream")
    for number, (failure, reason) in enumerate(zip(failures, reasons, strict=True), 3):
        assert failure["error"]["line"] == number
        assert reason in failure["error"]["message"]
        assert failure["error"]["message"] in run.stderr
    assert "Line 7 repeats the custom_id 'text' of line 1" in run.stderr
    assert "2 answered, 4 failed" in run.stderr


def test_a_killed_run_resumes_to_the_results_of_an_unbroken_one(tiny_model, source, tmp_path):
    count, model = 40, tiny_model("llama")
    lines = [request(str(i), prompt="Same", temperature=1, max_tokens=20, ignore_eos=True) for i in range(count)]
    source.write_text("\n".join(lines))
    broken, unbroken = tmp_path / "broken.jsonl", tmp_path / "unbroken.jsonl"
    with subprocess.Popen(command(source, broken, model, "--max-num-seqs", "1"), stderr=subprocess.DEVNULL) as run:
        eventually(lambda: broken.exists() and broken.read_bytes().count(b"\n") >= 3)
        run.kill()
    *kept, last, _ = broken.read_bytes().split(b"\n")
    assert len(kept) < count - 1
    broken.write_bytes(b"\n".join([*kept, last[:-40]]))

    for target in (broken, unbroken):
        subprocess.run(command(source, target, model, "--max-num-seqs", "2"), check=True, capture_output=True)
    assert broken.read_bytes().split(b"\n")[: len(kept)] == kept
    resumed, whole = (
        [(result["custom_id"], result["response"]["body"]["choices"][0]["text"]) for result in results(path)]
        for path in (broken, unbroken)
    )
    assert resumed == whole
    assert [custom_id for custom_id, _ in resumed] == [str(i) for i in range(count)]
    assert len({text for _, text in resumed}) == count


def test_a_dead_engine_leaves_no_failures_behind(tiny_model, source, tmp_path):
    fault = "from octavo.engine.engine import Engine; Engine.step = lambda self: 1 / 0"
    script = f"{fault}\nfrom octavo.cli.main import main\nraise SystemExit(main())"
    arguments = command(source, tmp_path / "out.jsonl", tiny_model("llama"))[3:]
    run = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert (run.returncode, results(tmp_path / "out.jsonl")) == (1, [])
    assert "the same command will resume" in run.stderr


def test_an_output_cut_at_any_byte_is_made_whole(source, tmp_path):
    target = tmp_path / "out.jsonl"
    fill(source, target)
    whole = target.read_bytes()
    for length in range(0, len(whole) + 1, 3):
        target.write_bytes(whole[:length] + b"\0" * (length % 2))
        assert fill(source, target) == whole[:length].count(b"\n")
        assert target.read_bytes() == whole


@pytest.mark.parametrize("change", ["model", "body", "order", "fewer lines", "notes"])
def test_a_foreign_output_is_refused_and_left_alone(source, tmp_path, change):
    target = tmp_path / "out.jsonl"
    fill(source, target)
    texts = {"body": CLEAN.replace("Two", "Too"), "order": "\n".join(LINES[::-1]), "fewer lines": LINES[0]}
    source.write_text(texts.get(change, CLEAN), encoding="utf-8")
    if change == "notes":
        target.write_text("my notes, with no final newline")
    before = target.read_bytes()
    with pytest.raises(OctavoError, match="no result of this input"):
        fill(source, target, "another" if change == "model" else "model")
    assert target.read_bytes() == before


def test_two_runs_cannot_share_an_output(source, tmp_path):
    target = tmp_path / "out.jsonl"
    with open_batch(source, "model") as batch, open_results(target, batch), pytest.raises(OctavoError, match="Another"):
        fill(source, target)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", " \n\n \t\n").encode(),
        CLEAN.removesuffix("\n").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    ],
    ids=["BOM", "CRLF", "CR", "blank lines", "no final newline", "UTF-16", "UTF-16 unmarked", "joined files"],
)
def test_a_file_reads_the_same_however_it_was_saved(source, saved):
    digests = [line.digest for line in read(source)]
    source.write_bytes(saved)
    assert [(line.digest, line.body) for line in read(source)] == [
        (digest, json.loads(text)["body"]) for digest, text in zip(digests, LINES, strict=True)
    ]


def test_a_line_in_another_encoding_fails_alone(source):
    source.write_bytes(request("old", prompt="Café").encode("cp1252") + b"\n" + CLEAN.encode())
    bad, *good = read(source)
    assert (bad.custom_id, "not UTF-8" in bad.problem) == ("old", True)
    assert [(line.number, line.problem) for line in good] == [(2, None), (3, None), (4, None)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (("missing", "out"), "No such file"),
        (("in.jsonl", "in.jsonl"), "both the input and the output"),
        (("in.jsonl", "missing/out"), "No such file"),
        (("list.json", "out"), "no list around them"),
        (("/dev/null", "out"), "is empty"),
    ],
)
def test_wrong_files_are_reported_before_any_model_loads(source, tmp_path, capsys, files, message):
    (tmp_path / "list.json").write_text(json.dumps(list(map(json.loads, LINES)), indent=2))
    paths = [str(tmp_path / name) for name in files]
    assert main(["run-batch", "-i", paths[0], "-o", paths[1], "--model", str(tmp_path / "no model")]) != 0
    assert message in capsys.readouterr().err
    assert (source.read_text(encoding="utf-8"), (tmp_path / "out").exists()) == (CLEAN, False)


def test_a_port_is_refused(source, tmp_path, capsys):
    assert main(["run-batch", "-i", str(source), "-o", str(tmp_path / "out"), "--model", "m", "--port", "1"]) == 2
    assert "opens no port" in capsys.readouterr().err
