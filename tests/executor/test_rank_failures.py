"""Ranks that cannot start, that freeze, or whose server goes. Most tests need no torch, as one rank shows the same."""

import pickle
import signal
import sys

import psutil
import pytest

from octavo import LLM, EngineArgs
from octavo.core.errors import SettingError, StartupError
from octavo.core.parallelism import Parallelism
from octavo.executor import launch
from octavo.executor.distributed import explain_hung_start
from octavo.executor.group import Seat
from octavo.executor.local.group import start_local_groups
from tests.support.generation import answer, greedy
from tests.support.ranks import ENDLESS, ranks_of, wait_until_gone
from tests.support.ray_cluster import QUIET
from tests.support.server_process import ServerProcess, eventually, read_events
from tests.support.tiny_models import write_tiny_model

ONE_RANK = ("--distributed-executor-backend", "mp", "--skip-tokenizer-init")
STOP_BEFORE = """
import os, signal
from octavo.executor.distributed import DistributedExecutor as Executor
method = Executor.{method}
def stop_a_rank_first(self, *args, **keywords):
    os.kill(max(self._process_ids.items())[1], signal.SIGSTOP)
    print("stopped", flush=True)
    return method(self, *args, **keywords)
Executor.{method} = stop_a_rank_first
"""
QUICK_CHECKS = "from octavo.api import engine_thread\nengine_thread.IDLE_CHECK_SECONDS = 0.1"


@pytest.fixture
def small(tmp_path):
    return write_tiny_model(tmp_path, "llama", vocab_size=211)


@pytest.fixture
def no_ranks(monkeypatch):
    monkeypatch.setattr(launch, "start_local_groups", lambda *_, **__: pytest.fail("ranks were started"))


@pytest.mark.usefixtures("no_ranks")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 3}, "4 attention heads: use 1, 2 or 4"),
        ({"pipeline_parallel_size": 3}, "--pipeline-parallel-size 3"),
        ({"data_parallel_size": 2, "distributed_executor_backend": "uni"}, "must be mp or ray"),
        ({"data_parallel_size": 1000, "tensor_parallel_size": 2}, "2000 ranks"),
    ],
)
def test_sizes_that_cannot_work(small, settings, message):
    (small / "model.safetensors").unlink()
    with pytest.raises(SettingError, match=message):
        LLM(small, skip_tokenizer_init=True, **settings)


@pytest.mark.usefixtures("no_ranks")
def test_too_few_gpus(small, monkeypatch):
    monkeypatch.setattr(launch, "count_cards", lambda _: 2)
    with pytest.raises(SettingError, match="need 4 GPUs, but this machine shows 2"):
        LLM(small, skip_tokenizer_init=True, tensor_parallel_size=2, data_parallel_size=2)


@pytest.mark.usefixtures("no_ranks")
@pytest.mark.parametrize(
    ("package", "settings"),
    [("torch", {"tensor_parallel_size": 2, "backend": "portable"}), ("ray", {"distributed_executor_backend": "ray"})],
)
def test_a_missing_extra(small, monkeypatch, package, settings):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(StartupError, match=rf"needs {package}; install it with: .* install 'psutil.* 'ray.* 'torch"):
        LLM(small, skip_tokenizer_init=True, **settings)


def test_a_ranks_refusal_is_the_engines_and_leaves_no_process(small):
    weights = small / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-99])
    before = set(psutil.Process().children())
    with pytest.raises(StartupError, match=r"model\.safetensors"):
        LLM(small, skip_tokenizer_init=True, distributed_executor_backend="mp")
    assert set(psutil.Process().children()) <= before


def test_large_orders_and_replies_that_cross_do_not_deadlock():
    """Each far exceeds a socket's buffer, and the rank reads no order until its last reply is taken."""
    (group,) = start_local_groups(EngineArgs("unused"), on_cards=False)
    try:
        group.send(0, pickle.dumps(("x" * (4 << 20), ())))  # The complaint repeats the method's name.
        group.send(0, bytes(4 << 20))
        index, reply = group.receive(120)
        assert index == 0 and len(pickle.loads(reply).failure.summary) > 4 << 20
    finally:
        group.close()


def test_a_frozen_rank_fails_health_even_when_idle_and_may_recover(small):
    env = {"VLLM_ENGINE_ITERATION_TIMEOUT_S": "0.5"}
    with ServerProcess(small, *ONE_RANK, env=env, prelude=QUICK_CHECKS) as server:
        (rank,) = ranks_of(server.ready(), 1)
        rank.suspend()
        eventually(lambda: server.fetch("/health")[0] == 503)
        server.wait_for_log(rf"no answer from rank 0 .* for 0.5 s: .* has stopped rank 0 \(pid {rank.pid}\)")
        rank.resume()
        eventually(lambda: server.fetch("/health")[0] == 200)
        assert server.complete([5, 6], max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        rank.suspend()
        server.process.kill()
        wait_until_gone([rank])


@pytest.mark.full
def test_a_rank_that_stays_frozen_ends_the_server(small):
    env = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "8"}
    with ServerProcess(small, "-tp", 2, "--skip-tokenizer-init", env=env) as server:
        ranks = ranks_of(server.ready(), 2)
        stream = server.send("/v1/completions", ENDLESS | {"stream": True}).getresponse()
        stream.readline()
        ranks[1].suspend()
        assert "error" in read_events(stream)[-1]
        assert server.wait() == 1
        assert f"has stopped rank 1 (pid {ranks[1].pid})" in server.log
        wait_until_gone(ranks)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.full)])
def test_no_rank_outlives_a_server_that_is_loading(small, number):
    flags = ("-dp", 2, "--skip-tokenizer-init")
    with ServerProcess(small, *flags, prelude=STOP_BEFORE.format(method="begin_load")) as server:
        server.wait_for_log("stopped\n")
        ranks = ranks_of(server, 2)
        server.process.send_signal(number)
        wait_until_gone(ranks)
        assert "is ready" not in server.log


@pytest.mark.full
def test_a_first_exchange_that_hangs(small):
    flags = ("-tp", 2, "--skip-tokenizer-init", "--distributed-timeout-seconds", 2)
    with ServerProcess(small, *flags, prelude=STOP_BEFORE.format(method="join")) as server:
        ranks = ranks_of(server, 2)
        assert server.wait() == 1
        last_line = server.log.splitlines()[-1]
        assert last_line.startswith("octavo: error: The ranks' first exchange did not finish in 2 s")
        assert last_line.endswith(f"has stopped rank 1 (pid {ranks[1].pid}).")
        wait_until_gone(ranks)


@pytest.mark.parametrize(
    ("addresses", "card", "advice"),
    [
        ("aa", 0, "NCCL_P2P_DISABLE=1"),
        ("ab", 0, "NCCL_SOCKET_IFNAME"),
        ("ab", None, "GLOO_SOCKET_IFNAME"),
        ("aa", None, "loopback"),
    ],
)
def test_the_likely_cause_of_a_hang_depends_on_where_the_ranks_are(addresses, card, advice):
    ranks = zip(Parallelism(2).ranks(), addresses, strict=True)
    assert advice in explain_hung_start([Seat(rank, 0, 0, 1, dict, address, card=card) for rank, address in ranks])


@pytest.mark.full
def test_without_a_ray_cluster_the_ranks_run_here_and_say_so(small, monkeypatch, caplog):
    for name, value in (QUIET | {"RAY_ADDRESS": "local"}).items():
        monkeypatch.setenv(name, value)
    llm = LLM(small, skip_tokenizer_init=True, distributed_executor_backend="ray")
    assert len(answer(llm, {"prompt_token_ids": [5, 6]}, greedy(3, ignore_eos=True)).token_ids) == 3
    assert "No Ray cluster is running" in caplog.text


def test_the_log_level(small):
    with ServerProcess(small, *ONE_RANK, "--log-level", "warning", "--swap-space", 1) as server:
        server.ready().complete([5, 6], max_tokens=1)
        server.process.terminate()
        assert server.wait() == 0
        assert "WARNING" in server.log and "INFO" not in server.log
