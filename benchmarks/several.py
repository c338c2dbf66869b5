"""Measures a server of three models, on Linux: a busy one's speed, the memory given back, and the time to come back.

python several.py [--rounds N]
"""

import argparse
import json
import statistics
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from servers import running

BUSY = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SERVE = f"{sys.executable} -m octavo serve {{models}} --port {{{{port}}}} --no-speculation"
ALL = SERVE.format(models=f"{BUSY} {SMALL} {EMBEDDER}")
TOKENS = 8
IDLE_S = 1.5
RELOADS = 3


def call(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))


def chat_seconds(port: int, model: str, tokens: int) -> float:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
    start = time.perf_counter()
    call(port, "/v1/chat/completions", body | {"max_tokens": tokens, "ignore_eos": True})
    return time.perf_counter() - start


def load_all(port: int) -> None:
    chat_seconds(port, BUSY, 1)
    chat_seconds(port, SMALL, 1)
    call(port, "/v1/embeddings", {"model": EMBEDDER, "input": "Hello"})


def resident_mb(pid: int) -> int:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return round(int(fields["VmRSS"].split()[0]) * 1024 / 1e6)


def await_unloading(port: int) -> None:
    while any(card["state"] != "unloaded" for card in call(port, "/v1/models")["data"]):
        time.sleep(0.05)


def memory_and_reloads() -> dict[str, Any]:
    with running(f"{ALL} --idle-unload-seconds {IDLE_S}") as (port, pid):
        resident = {"at_start": resident_mb(pid)}
        load_all(port)
        load_all(port)  # A first load that fills the packed cache may outlast another model's idle time.
        resident["loaded"] = resident_mb(pid)
        seconds = []
        for _ in range(RELOADS):
            await_unloading(port)
            resident["unloaded"] = resident_mb(pid)
            seconds.append(round(chat_seconds(port, BUSY, 1), 2))
    return {"resident_mb": resident, "first_token_after_unloading_s": seconds}


def share_of_solo_speed(rounds: int) -> dict[str, Any]:
    """The two servers take turns, in alternating order, so that the machine's moods fall on both."""
    with running(SERVE.format(models=BUSY)) as (solo, _), running(ALL) as (shared, _):
        load_all(shared)
        chat_seconds(solo, BUSY, 1)
        ratios = []
        for number in range(rounds):
            order = (solo, shared) if number % 2 else (shared, solo)
            seconds = {port: chat_seconds(port, BUSY, TOKENS) for port in order}
            ratios.append(seconds[solo] / seconds[shared])
    return {"share_of_solo_speed_quartiles": [round(ratio, 3) for ratio in statistics.quantiles(ratios)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    print(json.dumps(memory_and_reloads()), flush=True)
    print(json.dumps(share_of_solo_speed(rounds)))


if __name__ == "__main__":
    main()
