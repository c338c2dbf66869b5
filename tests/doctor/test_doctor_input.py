"""`octavo doctor FILE`: every way that text arrives, the output's shape, and input that is damaged or hostile."""

import gzip
import io
import json
import random
import re
import textwrap
import time

import pytest

from octavo.cli.main import main
from octavo.core.errors import ValidationError
from octavo.doctor.diagnosis import diagnose
from octavo.doctor.findings import format_findings
from octavo.doctor.paste import decode
from tests.doctor.test_doctor_rules import FAULTS, OLD_STRING
from tests.support.reports import report, undefined

MACHINE = {
    "torch": "2.7.0+cu128",
    "vllm": "0.7.2",
    "gpus": ["NVIDIA GeForce RTX 5080"] * 2,
    "link": "PHB",
    "packages": ["nvidia-nccl-cu12==2.26.2"],
    "variables": ["CUDA_HOME=/usr/local/cuda"],
}
TEXT = report(**MACHINE) + undefined(OLD_STRING)


def prefixed(prefix):
    return "".join(prefix + line for line in TEXT.splitlines(keepends=True)).encode()


FORMS = {
    "the older layout": (report(**MACHINE, sections=False) + undefined(OLD_STRING)).encode(),
    "the log first": (undefined(OLD_STRING) + report(**MACHINE)).encode(),
    "one line": " ".join(TEXT.split()).encode(),
    "wrapped": textwrap.fill(" ".join(TEXT.split()), 4000, break_on_hyphens=False)
    .replace("undefined ", "undefined\n")
    .encode(),
    "fenced": f"<details>\n\n```text\n{TEXT}```\n</details>".encode(),
    "quoted": prefixed("> > "),
    "escaped Markdown": TEXT.replace("_", "\\_").replace("[", "\\[").replace("]", "\\]").encode(),
    "bold labels": TEXT.replace("PyTorch version", "**PyTorch version**").encode(),
    "colours": re.sub(r"(GPU\d|ImportError|2\.7\.0)", "\x1b[1;31m\\1\x1b[0m", TEXT).encode(),
    "colours without escapes": re.sub(r"(GPU\d)", "\ufffd[4m\\1\ufffd[0m", TEXT).encode(),
    "vLLM's processes": prefixed("\x1b[1;36m(EngineCore_DP0 pid=4242)\x1b[0;0m "),
    "Ray's": prefixed("(RayWorkerWrapper pid=7, ip=10.0.0.2) [rank1]: "),
    "docker compose": prefixed("vllm-1  | 2026-05-01T10:00:00.123456789Z "),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "no-break spaces": TEXT.replace(" ", "\xa0").encode(),
    "Windows-1252": TEXT.replace(" ", "\xa0").encode("cp1252"),
    "UTF-8 with a mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": TEXT.encode("utf-16-le"),
    "big-endian UTF-16": TEXT.encode("utf-16-be"),
    "in a long log": b"INFO 05-01 10:00:00 [x.py:1] ValueError: survived\n" * 5000
    + TEXT.encode()
    + b"GET / 200\n" * 5000,
}


@pytest.fixture
def doctor(tmp_path, capsys):
    def run(data, *flags):
        (tmp_path / "paste").write_bytes(data)
        status = main(["doctor", str(tmp_path / "paste"), *flags])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(doctor, form):
    status, output, _ = doctor(FORMS[form], "--json")
    result = json.loads(output)
    env = result["environment"]
    assert (env["torch"], env["torch_cuda"], env["vllm"], env["driver"]) == (
        "2.7.0+cu128",
        "12.8",
        "0.7.2",
        "580.95.05",
    )
    assert [(gpu["name"], gpu["capability"]) for gpu in env["gpus"]] == [("NVIDIA GeForce RTX 5080", "12.0")] * 2
    assert (env["gpu_links"], env["variables"]) == (["PHB"], {"CUDA_HOME": "/usr/local/cuda"})
    assert env["packages"] == {"torch": "2.7.0+cu128", "nvidia-nccl-cu12": "2.26.2"}
    (finding,) = result["findings"]
    assert list(finding) == ["id", "severity", "summary", "evidence", "fix"]
    assert (status, finding["id"]) == (1, "torch-abi-mismatch")
    assert finding["evidence"][0].endswith(f"vllm/_C.abi3.so: undefined symbol: {OLD_STRING}")


def test_standard_input_and_a_second_file(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(report(**MACHINE).encode())))
    (tmp_path / "log").write_text(undefined(OLD_STRING))
    assert main(["doctor", "-", str(tmp_path / "log")]) == 1
    output = capsys.readouterr().out
    assert output.startswith("error: torch-abi-mismatch\n  Certain: vllm 0.7.2")
    assert "\n      pip install --upgrade 'vllm>=0.9.0' --extra-index-url " in output


def test_a_sound_report_exits_with_0(doctor):
    assert doctor(report().encode())[0] == 0


def test_facts_from_pip_list_and_nvidia_smi():
    text = """$ pip list
torch                2.5.1+cu124
vllm                 0.7.0
| NVIDIA-SMI 570.86.10      Driver Version: 570.86.10      CUDA Version: 12.8     |
|   0  NVIDIA GeForce RTX 5090        Off |   00000000:01:00.0 Off |     N/A |
"""
    assert diagnose(text).findings[0].id == "gpu-too-new"


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (b"", "is empty"),
        (" \r\n".encode("utf-16"), "is empty"),
        (gzip.compress(TEXT.encode()), "is binary"),
        (random.Random(0).randbytes(5000), "is binary"),
        (bytes(100), "is binary"),
        (b"Dear Sir, my GPU is on fire.\n", "holds no environment report"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_report_gets_one_sentence(doctor, data, phrase):
    status, output, errors = doctor(data, "--json")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert phrase in errors


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["/absent"], "No such file"),
        (["/"], "Is a directory"),
        (["-", "--python", "python"], "cannot go with a file"),
        (["--python", "/absent"], "is no program"),
        (["--timeout", "0"], "above 0"),
    ],
)
def test_a_wrong_command_line(capsys, words, phrase):
    assert main(["doctor", *words]) == 2
    assert phrase in capsys.readouterr().err


def test_pasted_text_never_becomes_a_command_or_an_escape():
    hostile = "$(boom);`boom`\x1b]0;boom\x07\u202e"
    for text, _, _ in FAULTS.values():
        for victim in ("vllm/", "0.11.0", "libowl", "owl_moe", "H100", "gfx1310", "outlines"):
            findings = diagnose(text.replace(victim, victim + hostile)).findings if victim in text else []
            commands = [line for finding in findings for line in finding.fix.splitlines()[1:]]
            assert not any("$(boom)" in line or "`boom`" in line for line in commands)
            assert all(line.isprintable() for line in format_findings(findings).splitlines())


def test_damaged_pastes_never_crash_it():
    rng = random.Random(0)
    texts = [text for text, _, _ in FAULTS.values()]
    junk = ["", "0", "9" * 5000, ".", "\n", " ", "\u0663", "\ud800", "{0}", "(", "_", "N/A", "\0", "-"]
    num_diagnosed = 0
    for _ in range(600):
        pieces = re.split(r"(\d+|\W)", "".join(rng.sample(texts, rng.randint(1, 3))))
        for _ in range(rng.randint(1, 60)):
            start = rng.randrange(len(pieces))
            pieces[start : start + rng.choice([1, 1, 1, 2, 40])] = [rng.choice(junk + rng.sample(pieces, 1))]
        try:
            diagnosis = diagnose(decode("".join(pieces).encode(errors="surrogatepass"), "It"))
        except ValidationError:
            continue
        assert json.loads(json.dumps(diagnosis.as_json()))["findings"] and format_findings(diagnosis.findings)
        num_diagnosed += 1
    assert num_diagnosed > 400


@pytest.mark.parametrize(
    "unit",
    [" ", "a", "\n> ", "\n(a pid=", "\x1b[1;", "[1;", "undefined symbol: _ZN1a", "GPU Topology GPU0 X ", "aError: "],
)
def test_work_grows_no_faster_than_the_input(unit):
    """In processor time, and with room for a factor of 4 where quadratic growth would need 16."""

    def seconds(size):
        text = TEXT + unit * (size // len(unit))
        start = time.process_time()
        diagnose(text)
        return time.process_time() - start

    assert seconds(800_000) < 64 * seconds(50_000) + 0.05
