"""Downloading and caching, with the real client against a stand-in hub on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from octavo import LLM
from octavo.checkpoint.gguf.source import choose_file
from octavo.checkpoint.source import ModelSource
from octavo.cli.main import main
from octavo.core.errors import StartupError
from tests.support.tiny_gguf import write_gguf, write_wide_model

NAME = "owner/model"
FIRST, SECOND = "1" * 40, "2" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
METADATA = {"config.json", "generation_config.json", "tokenizer.json", "additional_chat_templates/tool_use.jinja"}
INDEX = "model.safetensors.index.json"
UNWANTED = {"consolidated.safetensors", "onnx/model.safetensors", "onnx/config.json", "pytorch_model.bin", "model.py"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        is_listing = self.path.startswith("/api/")
        prefix = f"/api/models/{NAME}/revision/" if is_listing else f"/{NAME}/resolve/"
        if not self.path.startswith(prefix):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        revision, _, name = self.path.removeprefix(prefix).partition("/")
        commit = hub.branches.get(revision, revision)
        if commit not in (FIRST, SECOND):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if is_listing:
            siblings = [{"rfilename": name} for name in hub.files]
            return self.reply(200, {}, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        body = f"{name} at {commit}"
        if name == INDEX:
            body = json.dumps({"weight_map": {"a": SHARDS[1], "b": SHARDS[0], "c": SHARDS[1]}})
        body = hub.contents.get(name, body.encode())
        if hub.serves_ranges and (wanted := self.headers["Range"]):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self.reply(206, {"Content-Range": f"bytes {first}-{last}/{len(body)}"}, body[first : last + 1])
        hub.sent.add(name)
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.sent, server.token = [], set(), None
    server.contents, server.serves_ranges = {}, True
    server.branches = {"main": FIRST, "next": SECOND}
    server.files = {*METADATA, INDEX, *SHARDS, *UNWANTED}
    threading.Thread(target=server.serve_forever, args=(0.005,)).start()
    point_at(monkeypatch, server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.shutdown()
    server.server_close()


def test_only_what_is_needed_is_downloaded(hub):
    source = ModelSource(NAME)
    assert (source.metadata_folder() / "config.json").read_text() == f"config.json at {FIRST}"
    assert source.present_weight_files() == []
    assert hub.sent == METADATA
    assert [path.read_text() for path in source.weight_files()] == [f"{name} at {FIRST}" for name in SHARDS]
    assert hub.sent == {*METADATA, INDEX, *SHARDS}
    assert source.present_weight_files() == source.weight_files()


@pytest.mark.parametrize("weights", ["model.safetensors", "weights.safetensors"])
def test_a_repository_without_an_index(hub, weights):
    hub.files = {*METADATA, *UNWANTED, weights}
    assert [path.name for path in ModelSource(NAME).weight_files()] == [weights]
    assert hub.sent == {*METADATA, weights}


def test_a_cached_model_needs_no_request_and_no_http_client(hub, tmp_path):
    files = ModelSource(NAME).weight_files()
    hub.requests.clear()
    script = (
        "import sys; from octavo.checkpoint.source import ModelSource;"
        f"print(*ModelSource({NAME!r}).weight_files(), *[m for m in sys.modules if m.startswith(('http', 'requests'))])"
    )
    environment = {**os.environ, "HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": constants.ENDPOINT}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == [str(path) for path in files]
    assert hub.requests == []


@pytest.mark.parametrize("has_list", [True, False])
def test_a_partial_snapshot_is_completed_from_its_own_commit(hub, tmp_path, has_list):
    folder = ModelSource(NAME).weight_files()[0].parent
    lost = ["generation_config.json", SHARDS[1]]
    for name in lost:
        (folder / name).resolve().unlink()
    if not has_list:
        shutil.rmtree(tmp_path / "models--owner--model" / "octavo")
    hub.branches["main"] = SECOND
    ModelSource(NAME).weight_files()
    assert [(folder / name).read_text() for name in lost] == [f"{name} at {FIRST}" for name in lost]


def test_offline_a_partial_snapshot_is_refused(hub, monkeypatch):
    ModelSource(NAME).weight_files()[1].unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=f"lacks {SHARDS[1]}, and HF_HUB_OFFLINE"):
        ModelSource(NAME).weight_files()


def test_offline_another_programs_cache_serves(hub, monkeypatch, tmp_path, caplog):
    files = ModelSource(NAME).weight_files()
    shutil.rmtree(tmp_path / "models--owner--model" / "octavo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ModelSource(NAME).weight_files() == files
    assert "cannot confirm" in caplog.text


@pytest.mark.parametrize("revision", ["next", SECOND])
def test_revision_and_download_dir(hub, tmp_path, revision):
    folder = ModelSource(NAME, revision, str(tmp_path / "elsewhere")).metadata_folder()
    assert folder.is_relative_to(tmp_path / "elsewhere")
    assert (folder / "config.json").read_text() == f"config.json at {SECOND}"


def test_a_gated_model_needs_its_token(hub):
    hub.token = "letmein"
    with pytest.raises(StartupError, match=r"is gated;.*HF_TOKEN"):
        ModelSource(NAME).metadata_folder()
    assert len(ModelSource(NAME, token="letmein").weight_files()) == 2


@pytest.mark.parametrize(
    ("arguments", "absent", "message"),
    [
        (["owner/typo"], [], "neither a folder nor on the hub"),
        ([NAME, "v9"], [], "has no revision 'v9'"),
        ([NAME, "../main"], [], "is not a revision"),
        ([NAME], [INDEX, *SHARDS], "has no safetensors weights"),
        ([NAME], [SHARDS[1]], f"lacks its weight file {SHARDS[1]}"),
        ([NAME, None, f"{__file__}/cache"], [], "cannot be saved in"),
    ],
)
def test_failures(hub, arguments, absent, message):
    hub.files -= set(absent)
    with pytest.raises(StartupError, match=message) as failure:
        ModelSource(*arguments).weight_files()
    assert "\n" not in str(failure.value)


def test_an_unreachable_hub(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(monkeypatch, deaf.getsockname()[1])
        with pytest.raises(StartupError, match=r"the hub did not deliver \(.*refused\); check"):
            ModelSource(NAME).metadata_folder()


@pytest.fixture
def gguf_hub(hub, tmp_path_factory):
    """A repository with a Q4_0 in two parts, a Q8_0, and the stub of a config that such repositories often have."""
    root, folder = tmp_path_factory.mktemp("repository"), write_wide_model(tmp_path_factory.mktemp("m"), "llama_llama3")
    (root / "Q4_0").mkdir()
    write_gguf(root / "Q4_0" / "model-Q4_0.gguf", folder, lambda tensor: "Q4_0", split_max_tensors=12)
    write_gguf(root / "model.q8_0.gguf", folder, lambda tensor: "Q8_0")
    hub.contents = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*.gguf")}
    hub.files = {*hub.contents, "config.json", "mmproj-model-Q8_0.gguf"}
    return hub


def weight_type(name, **options):
    return LLM(name, skip_tokenizer_init=True, **options).llm_engine.info.model.weight_dtype


def test_a_gguf_is_planned_from_its_header_and_downloaded_only_to_run(gguf_hub, capsys):
    gguf_hub.token = "letmein"
    assert main(["plan", f"{NAME}:Q4_0", "--hf-token", "letmein"]) == 0
    assert "int4" in capsys.readouterr().out and not gguf_hub.sent
    assert weight_type(f"{NAME}:Q4_0", hf_token="letmein") == "int4"
    assert gguf_hub.sent == {name for name in gguf_hub.contents if "Q4_0" in name}
    gguf_hub.requests.clear()
    assert weight_type(f"{NAME}:q4_0") == "int4"
    assert gguf_hub.requests == []


def test_a_gguf_from_a_hub_without_ranges_and_then_offline(gguf_hub, monkeypatch, tmp_path):
    gguf_hub.serves_ranges = False
    assert weight_type(f"{NAME}/model.q8_0.gguf") == "int8"
    shutil.rmtree(tmp_path / "models--owner--model" / "octavo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weight_type(f"{NAME}:Q8_0") == "int8"


def test_a_repository_of_ggufs_needs_a_choice_only_if_there_is_one(gguf_hub):
    with pytest.raises(StartupError, match=f"has 2 GGUF models; choose as in {NAME}:Q4_0, from Q4_0, q8_0"):
        weight_type(NAME)
    with pytest.raises(StartupError, match="has no Q6_K file; choose as in"):
        weight_type(f"{NAME}:Q6_K")
    gguf_hub.files = {"model.q8_0.gguf", "model.safetensors"}
    assert weight_type(NAME, revision="next", load_format="gguf") == "int8"


@pytest.mark.parametrize(
    ("wanted", "others", "chosen"),
    [
        ("F16", ["m-BF16.gguf", "mmproj-m-F16.gguf"], "m-F16.gguf"),
        ("Q6_K", ["m-Q6_K_L.gguf", "m-UD-Q6_K.gguf"], "m-Q6_K.gguf"),
        ("Q4_K_XL", ["m-Q4_K_M.gguf"], "m-UD-Q4_K_XL.gguf"),
        ("Q4_0", ["m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf", "m-q4_0_4_4.gguf"], "m-q4_0.gguf"),
        (None, ["m.imatrix.gguf", "README.md"], "m-imatrix-Q8_0.gguf"),
    ],
)
def test_choosing_among_the_names_that_publishers_use(wanted, others, chosen):
    assert choose_file(NAME, [*others, chosen], wanted) == chosen
