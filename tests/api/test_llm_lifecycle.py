"""Interrupts, threads, dropping and exiting."""

import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from octavo import LLM, EngineDeadError
from octavo.api.request import Request
from octavo.engine.engine import Engine
from tests.support.generation import answer, greedy


def test_ctrl_c_drops_the_batch_and_leaves_the_model_usable(llm, monkeypatch):
    gc.collect()  # A Ctrl-C that lands in the finaliser of an earlier test's garbage is swallowed.
    expected = answer(llm, "a", greedy())
    before = llm.llm_engine.stats().generated_tokens
    step, caught = Engine.step, threading.Event()

    def interrupted_step(engine):
        while not caught.is_set():  # Python misses a signal that lands just as its thread begins to wait.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            caught.wait(10)
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupted_step)
    # A shell starts its background jobs with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["b", "c"], greedy(200, ignore_eos=True))
    finally:
        caught.set()
        signal.signal(signal.SIGINT, handler)
    assert answer(llm, "a", greedy()) == expected
    stats = llm.llm_engine.stats()
    assert (stats.generated_tokens, stats.num_running, stats.cache_usage) == (before + 2 + 8, 0, 0)


def test_threads_may_share_a_model(llm):
    def run(prompt):
        return answer(llm, prompt, greedy())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, "abcdefgh")) == list(map(run, "abcdefgh"))


def test_finished_requests_are_freed_without_the_collector(llm, monkeypatch):
    requests, init = weakref.WeakSet(), Request.__init__
    monkeypatch.setattr(Request, "__init__", lambda self, *a, **k: (init(self, *a, **k), requests.add(self))[0])
    gc.disable()
    try:
        llm.generate(list("abc"), greedy(2, n=2, stop="x"), use_tqdm=False)
        llm.reset_prefix_cache()  # The engine's thread has left its last step by now.
        assert len(requests) == 0
    finally:
        gc.enable()


def test_dropping_the_model_ends_its_thread_and_frees_the_engine(tiny_model, monkeypatch):
    closed, close = [], Engine.close
    monkeypatch.setattr(Engine, "close", lambda engine: (closed.append(weakref.ref(engine)), close(engine)))
    threads = set(threading.enumerate())
    engine = LLM(tiny_model("llama"), max_model_len=64)
    answer(engine, "a", greedy())
    del engine
    assert set(threading.enumerate()) <= threads
    assert [reference() for reference in closed] == [None]


def test_a_failed_step_raises_instead_of_hanging(tiny_model, monkeypatch):
    engine = LLM(tiny_model("llama"), max_model_len=64)
    monkeypatch.setattr(Engine, "step", lambda _: 1 / 0)
    for _ in range(2):
        with pytest.raises(EngineDeadError, match="ZeroDivisionError"):
            engine.generate(["a", "b"], use_tqdm=False)


SCRIPT = """
import asyncio, sys
from octavo import AsyncEngineArgs, AsyncLLMEngine, SamplingParams

engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=sys.argv[1]))
stream = engine.generate("a", SamplingParams(max_tokens=4000, ignore_eos=True), "left open")
print(asyncio.new_event_loop().run_until_complete(anext(stream)).finished)
print(sorted({"torch", "transformers", "jinja2", "rich"} & set(sys.modules)))
"""


def test_a_script_that_never_shuts_down_exits_cleanly_and_imports_little(tiny_model):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tiny_model("llama")], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n[]\n", "")
