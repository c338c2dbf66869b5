"""The routes for trainers over a real socket, with TRL's own clients as the trainer."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from unittest import mock

import numpy as np
import pytest
import torch

from octavo import AsyncEngineArgs, AsyncLLM
from octavo.distributed.weight_transfer.base import ParamMeta, WeightSource
from octavo.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from octavo.distributed.weight_transfer.nccl_common import trainer_init
from octavo.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine
from octavo.sampling_params import BeamSearchParams
from octavo.utils.network_utils import get_open_port
from tests.support.new_weights import PROMPT, bits, start, write_like, write_pair
from tests.support.packed_checkpoints import write_packed
from tests.support.server_process import ServerProcess, read_events
from tests.support.tiny_adapters import read_checkpoint

FLAGS = ["--skip-tokenizer-init", "--max-model-len", "256", "--enable-sleep-mode", "--max-request-cost", "20000"]
FLAGS += ["--weight-transfer-config", '{"backend": "nccl"}']
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("pair"))


@pytest.fixture(scope="module")
def fresh(pair):
    """The logprobs that each checkpoint gives after a start."""
    completions = [bits(start(folder))[0] for folder in pair]
    return [[at[token].logprob for token, at in zip(c.token_ids, c.logprobs, strict=True)] for c in completions]


@pytest.fixture(scope="module")
def process(pair):
    with ServerProcess(pair[0], *FLAGS, key="sesame", env=DEV_MODE) as process:
        yield process.ready()
        assert "Traceback" not in process.log


@pytest.fixture
def server(process, pair):
    assert reload(process, pair[0]) == (200, {"results": [None]})
    return process


def reload(server, folder):
    return server.fetch("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})


def logprobs(server):
    reply = server.complete(PROMPT, max_tokens=6, logprobs=0, ignore_eos=True)
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def message(reply):
    status, body = reply
    assert status == 400, body
    return body["error"]["message"]


def together(server, path, body, trainers_part):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.fetch, path, body)
        return trainers_part(), reply.result()


def connect(server):
    info = {"master_address": "127.0.0.1", "master_port": get_open_port(), "rank_offset": 1, "world_size": 2}
    group, reply = together(server, "/init_weight_transfer_engine", {"init_info": info}, lambda: trainer_init(info))
    assert reply[0] == 200
    return group


def listing(tensors):
    shapes = [list(tensor.shape) for tensor in tensors.values()]
    return {"update_info": {"names": list(tensors), "dtype_names": ["float32"] * len(tensors), "shapes": shapes}}


def send(server, group, tensors):
    def broadcast():
        for tensor in tensors.values():
            group.broadcast(torch.from_numpy(tensor), src=0)

    assert together(server, "/update_weights", listing(tensors), broadcast)[1][0] == 200


def send_in_vain(group):
    with pytest.raises(RuntimeError, match=r"(?i)closed|reset|broken"):  # The server hangs up; it is no timeout.
        group.broadcast(torch.zeros(1 << 20))


def test_the_key_guards_every_route(process):
    paths = process.fetch("/openapi.json")[1]["paths"]
    for path in ("/sleep", "/wake_up", "/is_sleeping", "/pause", "/collective_rpc", "/update_weights", "/server_info"):
        assert process.fetch(path, None if "get" in paths[path] else {}, {"Authorization": "Bearer no"})[0] == 401


def test_weights_come_from_disk_or_not_at_all(server, pair, fresh, tmp_path):
    assert logprobs(server) == fresh[0]
    tensors = read_checkpoint(pair[1])
    del tensors[UP]
    assert UP in message(reload(server, write_like(pair[1], tmp_path / "short", tensors)))
    assert "reload_weights" in message(server.fetch("/collective_rpc", {"method": "execute"}))
    assert "takes only" in message(server.fetch("/collective_rpc", {"method": "reload_weights", "kwargs": {"a": 1}}))
    assert logprobs(server) == fresh[0]
    assert reload(server, pair[1])[0] == 200
    assert logprobs(server) == fresh[1] != fresh[0]


def test_a_sleeping_or_paused_server_turns_requests_away_or_keeps_them(server, fresh):
    request = {"prompt": PROMPT, "max_tokens": 1}
    assert server.fetch("/sleep?level=2", b"") == (200, {"status": "sleeping", "level": 2})
    assert server.fetch("/wake_up?tags=weights", b"") == (200, {"status": "sleeping", "tags": ["weights"]})
    assert server.fetch("/is_sleeping") == (200, {"is_sleeping": True})
    assert (server.fetch("/v1/completions", request)[0], server.fetch("/health")[0]) == (503, 200)
    assert server.fetch("/wake_up?tags=kv_cache", b"")[1]["status"] == "awake"
    assert logprobs(server) == fresh[0]

    assert server.fetch("/pause?mode=wait", b"") == (200, {"status": "paused"})
    assert (server.fetch("/v1/completions", request)[0], server.fetch("/is_paused")[1]) == (503, {"is_paused": True})
    assert server.fetch("/pause?mode=keep&clear_cache=false", b"")[0] == 200
    kept = server.send("/v1/completions", request)
    assert server.fetch("/resume", b"") == (200, {"status": "resumed"})
    assert kept.getresponse().status == 200
    for query in ("/pause?mode=later", "/pause?clear_cache=2", "/sleep?level=3", "/sleep?mode=x", "/wake_up?tags=all"):
        assert "must be" in message(server.fetch(query, b""))
    assert logprobs(server) == fresh[0]


def test_a_transfer_counts_only_once_it_is_finished_and_whole(server, pair, fresh):
    tensors = read_checkpoint(pair[1])
    up = {UP: tensors.pop(UP)}
    group = connect(server)
    assert "start_weight_update" in message(server.fetch("/update_weights", listing(up)))
    send_in_vain(group)
    group = connect(server)
    for parts, cause in (([tensors], "lacks"), ([tensors, {UP: up[UP][1:]}], "has shape"), ([tensors, up], None)):
        assert server.fetch("/start_weight_update", {})[0] == 200
        for part in parts:
            send(server, group, part)
        assert logprobs(server) == fresh[0]
        reply = server.fetch("/finish_weight_update", b"")
        assert cause in message(reply) if cause else reply[0] == 200
    assert logprobs(server) == fresh[1]


def test_a_trainer_that_misleads_or_leaves_changes_nothing(server, pair, fresh):
    up = {UP: read_checkpoint(pair[1])[UP]}

    for fault, cause in ((send_in_vain, "having announced"), (lambda group: group.destroy(), "did not arrive")):
        group = connect(server)
        server.fetch("/start_weight_update", {})
        assert cause in message(together(server, "/update_weights", listing(up), lambda: fault(group))[1])  # noqa: B023
        assert "No update is open" in message(server.fetch("/finish_weight_update", {}))
    info = listing(up)["update_info"]
    for change in ({"shapes": [[1 << 40]]}, {"shapes": []}, {"dtype_names": ["real"]}, {"names": [1]}, {"src": 1}):
        assert "trainer is connected" not in message(server.fetch("/update_weights", {"update_info": info | change}))
    assert "master_address" in message(server.fetch("/init_weight_transfer_engine", {"init_info": {}}))
    assert logprobs(server) == fresh[0]


def test_beams_over_http_are_those_of_python_and_cost_their_candidates(server, pair):
    [expected] = start(pair[0]).beam_search([PROMPT], BeamSearchParams(3, 5, length_penalty=0.5))
    fields = {"use_beam_search": True, "n": 3, "max_tokens": 5, "length_penalty": 0.5, "return_token_ids": True}
    reply = server.complete(PROMPT, logprobs=2, temperature=0.7, **fields)
    assert [PROMPT + choice["token_ids"] for choice in reply["choices"]] == [b.tokens for b in expected.sequences]
    for choice, beam in zip(reply["choices"], expected.sequences, strict=True):
        assert sum(choice["logprobs"]["token_logprobs"]) == pytest.approx(beam.cum_logprob)
    chunks = read_events(server.send("/v1/completions", {"prompt": PROMPT, "stream": True, **fields}).getresponse())
    assert [c["choices"][0]["token_ids"] for c in chunks] == [choice["token_ids"] for choice in reply["choices"]]

    wide = {"prompt": [5], "n": 20, "max_tokens": 20}
    assert server.fetch("/v1/completions", wide)[0] == 200
    assert "--max-request-cost" in message(server.fetch("/v1/completions", wide | {"use_beam_search": True}))
    assert "cannot have min_tokens" in message(
        server.fetch("/v1/completions", {"prompt": [5], "min_tokens": 2, **fields})
    )


STUCK_TRANSFER = """
import time
from octavo.api.trainer_link import TrainerLink
def connect(self, info):
    print("Waiting for the trainer", flush=True)
    time.sleep(1000)
TrainerLink.connect = connect
"""


def test_a_signal_stops_a_server_that_waits_for_a_trainer(pair):
    with ServerProcess(pair[0], *FLAGS, env=DEV_MODE, prelude=STUCK_TRANSFER) as server:
        waiting = server.ready().send("/init_weight_transfer_engine", {"init_info": {}})
        server.wait_for_log("Waiting for the trainer")
        server.process.terminate()
        assert server.wait() == 0 and "Traceback" not in server.log
        waiting.close()


ENDLESS_STEPS = """
import time
from octavo.engine.engine import Engine
def step(engine):
    print("Stepping", flush=True)
    time.sleep(0.01)
    return []
Engine.step = step
Engine.run_at_once = lambda engine, requests: None
"""


def test_an_embedding_that_a_pause_aborts_is_a_503(pair):
    with ServerProcess(pair[0], *FLAGS, "--runner", "pooling", env=DEV_MODE, prelude=ENDLESS_STEPS) as server:
        embedding = server.ready().send("/v1/embeddings", {"input": PROMPT})
        server.wait_for_log("Stepping")
        assert server.fetch("/pause", b"")[0] == 200
        assert embedding.getresponse().status == 503


class Source(WeightSource):
    def __init__(self, tensors, alter=list):
        self.tensors = {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}
        self.alter, self.num_gathered = alter, 0

    @cached_property
    def metadata(self):
        return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self.tensors.items()]

    def iter_full(self):
        for item in self.alter(list(self.tensors.items())):
            self.num_gathered += 1
            yield item


def test_the_trainers_engine_sends_whole_updates_and_says_why_not(pair):
    def engine(source, rank=0, world_size=2):
        info = NCCLTrainerInitInfo("127.0.0.1", get_open_port(), world_size, rank=rank)
        return NCCLTrainerWeightTransferEngine.trainer_init(info, client=client, source=source)

    tensors = read_checkpoint(pair[1])
    with ServerProcess(pair[0], *FLAGS, "-q", "int8", env=DEV_MODE) as server:
        client = HTTPVLLMWeightSyncClient(server.ready().url + "/")
        before = logprobs(server)
        assert server.fetch("/server_info?config_format=json")[1]["vllm_config"]["model_config"]["quantization"] is None
        with pytest.raises(RuntimeError, match="world_size must be"):
            engine(Source(tensors), world_size=1)
        engine(helper := Source(tensors), rank=1).send_weights()
        assert helper.num_gathered == len(tensors)

        for source, error, cause in (
            (Source(tensors, reversed), ValueError, "in the place of"),
            (Source(tensors, lambda items: items[:-1]), ValueError, "shorter"),
            (Source(tensors, lambda items: items * 2), ValueError, "longer"),
            (Source(tensors | {UP: np.zeros(1 << 22, np.float32)}), RuntimeError, "larger than the model"),
        ):
            with pytest.raises(error, match=cause):
                (failed := engine(source)).send_weights()
            with pytest.raises(RuntimeError, match="call trainer_init again"):
                failed.send_weights()
        with pytest.raises(RuntimeError, match="lacks"):
            engine(Source({UP: tensors[UP]})).send_weights()
        assert logprobs(server) == before

        working = engine(Source(tensors))
        working.send_weights()
        sent = logprobs(server)
        assert reload(server, pair[1])[0] == 200 and logprobs(server) == sent != before
        working.source = Source(read_checkpoint(pair[0]))
        working.send_weights()
        assert logprobs(server) == before


def test_a_refused_trainer_hears_at_once_and_may_use_its_port_again(process):
    info = NCCLTrainerInitInfo("127.0.0.1", get_open_port(), 2, rank=0)
    refusals = []
    for _ in range(2):
        with pytest.raises(RuntimeError, match="answered 401") as refusal:
            NCCLTrainerWeightTransferEngine.trainer_init(
                info, client=HTTPVLLMWeightSyncClient(process.url), source=Source({})
            )
        refusals.append(refusal)  # Its traceback keeps the first try's objects alive.


def test_a_trainer_whose_port_is_taken_disturbs_no_server():
    client = mock.Mock(HTTPVLLMWeightSyncClient)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        info = NCCLTrainerInitInfo(*taken.getsockname(), 2, rank=0)
        NCCLTrainerWeightTransferEngine.trainer_init(info, client=client, source=Source({}))
    assert client.mock_calls == []


def test_a_quantised_checkpoint_says_so_to_trainers(tmp_path):
    engine = AsyncLLM(AsyncEngineArgs(str(write_packed(tmp_path, "awq").folder), skip_tokenizer_init=True))
    engine.shutdown()
    assert engine.trainer_view["model_config"]["quantization"] == "awq"


TRAINER = """
import json, sys
from accelerate import PartialState
from safetensors.torch import load_file
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_client import VLLMClient
from trl.generation.weight_transfer import WeightTransferClient

PartialState()
url, prompt, *folders = sys.argv[1:]
first, second = (load_file(f"{folder}/model.safetensors") for folder in folders)
listing = {"names": list(first), "dtype_names": ["float32"] * len(first), "shapes": [t.shape for t in first.values()]}
transfer, client = WeightTransferClient(AsyncVLLMClient(url), listing), VLLMClient(url)

def logprobs():
    rollout = client.generate([json.loads(prompt)], temperature=0, max_tokens=6, generation_kwargs={"ignore_eos": True})
    return [position[0] for position in rollout["logprobs"][0]]

transfer.init_weight_transfer()
transfer.pause()
transfer.send_weights(iter(first.items()))
transfer.resume()
seen = [logprobs()]
client.communicator = transfer.model_update_group  # Its own init_communicator insists on CUDA.
client.update_named_params([(n, "float32", list(t.shape)) for n, t in second.items()], iter(second.items()))
client.reset_prefix_cache()
print(json.dumps([*seen, logprobs()]))
client.close_communicator()
"""


@pytest.mark.full
def test_trls_clients_send_weights_to_two_replicas(pair, fresh):
    old, new = pair
    with ServerProcess(old, *FLAGS, "--data-parallel-size", "2", env=DEV_MODE) as server:
        command = [
            sys.executable,
            "-m",
            "octavo",
            "run",
            "-c",
            TRAINER,
            server.ready().url,
            json.dumps(PROMPT),
            new,
            old,
        ]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"no_proxy": "127.0.0.1"})
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout.splitlines()[-1]) == fresh[::-1]
