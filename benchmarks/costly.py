"""Sends requests that are meant to hurt a server, each beside a bystander who asks for short completions.

    python benchmarks/costly.py MODEL [--only PATTERN] [--copies 1] [--seconds 10] [FLAG OF octavo serve ...]
    python benchmarks/costly.py --port PORT --pid PID

Each row gives the request's status ("open" if it was still running when its time was up), the bystander's failures and
worst latency, and for the server's process tree the CPU time and the peak memory, as summed RSS and as PSS, which
counts shared pages once. It exits with 1 if the bystander fails or waits over 1.5 s, the RSS passes 1.5 GB, or a status
is 5xx and not 503. The bodies suit a context of 4,096 tokens and SmolLM2's vocabulary. It needs Linux.
"""

import argparse
import http.client
import itertools
import json
import re
import shlex
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass

import psutil
from servers import running

MAX_LATENCY_S, MAX_MEMORY_BYTES = 1.5, 1_500_000_000
DATA_LIMIT_BYTES = 8 << 30
"""Room for a cache that is reserved and not touched."""
COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
BYSTANDER = b'{"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0, "ignore_eos": true}'
LONG_TOKEN = 45855
"""Eighty # signs."""
MB = 1_000_000


@dataclass(frozen=True)
class Costly:
    path: str
    fields: Callable[[], dict | bytes]
    """A function, as some bodies take a while to make."""
    reads: bool = True
    """Whether the client reads the answer."""

    def body(self) -> bytes:
        fields = self.fields()
        return fields if isinstance(fields, bytes) else json.dumps(fields, separators=(",", ":")).encode()


def completion(fields: Callable[[], dict], *, reads: bool = True) -> Costly:
    return Costly(COMPLETIONS, lambda: {"prompt": "a", "max_tokens": 3, **fields()}, reads)


def chat(fields: Callable[[], dict], path: str = CHAT, *, reads: bool = True) -> Costly:
    return Costly(path, lambda: {"messages": turns(1), "max_tokens": 3, **fields()}, reads)


def turns(count: int, text: str = "a") -> list[dict]:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index in range(count)]


def nested_all_of() -> dict:
    definitions = {f"d{index}": {"allOf": [{"$ref": f"#/$defs/d{index + 1}"}] * 3} for index in range(17)}
    return {"$defs": definitions | {"d17": {"type": "string", "pattern": "^a+b$"}}, "$ref": "#/$defs/d0"}


def many_keys(count: int, last: bytes) -> bytes:
    keys = b",".join(b'"%x":0' % index for index in range(count))
    return b'{"prompt":"a","max_tokens":3,%s,"z":%s}' % (keys, last)


def repeated(item: bytes, count: int) -> bytes:
    return b'{"prompt":"a","max_tokens":3,"x":[%s]}' % b",".join([item] * count)


def long_words() -> list[str]:
    return [" ".join(str(index * 1000 + place) for place in range(200))[:1024] for index in range(128)]


def tools(count: int, num_properties: int) -> list[dict]:
    schema = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(num_properties)}}
    return [{"type": "function", "function": {"name": f"f{index}", "parameters": schema}} for index in range(count)]


ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
WIDE = {"n": 256, "max_tokens": 1500, "ignore_eos": True}
COSTLY: dict[str, Costly] = {
    "nested allOf": completion(lambda: {"structured_outputs": {"json": nested_all_of()}}),
    "huge repetition": completion(
        lambda: {"structured_outputs": {"grammar": "start: /[bc]/ t{100000000}\nt: /a{5000}/"}}
    ),
    "ambiguous grammar": completion(
        lambda: {
            "structured_outputs": {"grammar": "start: s\ns: s s s s s s s s | s s | /./"},
            "n": 127,
            "logit_bias": {LONG_TOKEN: 100},
        }
    ),
    "prompt logprobs times n": completion(lambda: {"prompt": [500] * 1000, "n": 1000, "prompt_logprobs": 20}),
    "every seat": completion(lambda: {"n": 256, **ENDLESS}),
    "the whole queue": completion(lambda: {"n": 16384}),
    "keys and one NaN": Costly(COMPLETIONS, lambda: many_keys(1_450_000, b"NaN")),
    "bad words times prompts": completion(lambda: {"prompt": ["a"] * 300, "bad_words": long_words(), "max_tokens": 1}),
    # Replies, as large as the limit on cost allows.
    "echo with logprobs": completion(lambda: {"prompt": [500] * 1000, "n": 700, "echo": True, "logprobs": 20}),
    "scoring a batch": completion(
        lambda: {"prompt": [[index] * 700 for index in range(1024)], "echo": True, "logprobs": 20, "max_tokens": 0}
    ),
    "token ids times n": completion(lambda: {"prompt": [500] * 4000, "n": 4000, "return_token_ids": True}),
    "truncated echo": chat(
        lambda: {
            "messages": turns(2, "word " * MB),
            "continue_final_message": True,
            "echo": True,
            "truncate_prompt_tokens": 8,
            "n": 24,
        }
    ),
    "top logprobs": chat(lambda: {"n": 190, **ENDLESS, "logprobs": True, "top_logprobs": 20}),
    "unread stream": completion(lambda: {"n": 190, **ENDLESS, "logprobs": 20, "stream": True}, reads=False),
    "unread echo": completion(
        lambda: {"prompt": [500] * 1000, "n": 700, "echo": True, "logprobs": 20, "stream": True}, reads=False
    ),
    "prompts times n": completion(lambda: {"prompt": ["a"] * 1024, "n": 16, "stream": True}),
    # Work at every step.
    "listed tokens": completion(
        lambda: {**WIDE, "logit_bias": dict.fromkeys(range(1024), 1), "allowed_token_ids": list(range(100, 1124))}
    ),
    "stop strings": completion(
        lambda: {**WIDE, "stop": [f"{index:~>1024}" for index in range(1024)], "stop_token_ids": list(range(128))}
    ),
    "bad words that almost match": completion(
        lambda: {**WIDE, "logit_bias": {"33": 100}, "bad_words": ["2" + "1" * (1023 - index) for index in range(128)]}
    ),
    # Bodies.
    "fewer keys and one NaN": Costly(COMPLETIONS, lambda: many_keys(MB, b"NaN")),
    "unknown fields": Costly(COMPLETIONS, lambda: many_keys(MB, b"0")),
    "empty lists": Costly(COMPLETIONS, lambda: repeated(b"[]", 5 * MB)),
    "fewer empty lists": Costly(COMPLETIONS, lambda: repeated(b"[]", MB)),
    "an object for a number": completion(lambda: {"top_p": {f"{index * 7919 % MB:x}": 0 for index in range(MB)}}),
    "a prompt of text": completion(lambda: {"prompt": "1" * 16 * MB, "truncate_prompt_tokens": 100}),
    "a prompt of ids": completion(lambda: {"prompt": [999] * 4 * MB, "truncate_prompt_tokens": 100}),
    "a batch of text": completion(lambda: {"prompt": [f"{index:4000}".replace(" ", "1") for index in range(1024)]}),
    "a batch to truncate": completion(lambda: {"prompt": ["1" * 16_000] * 1024, "truncate_prompt_tokens": 1}),
    "messages": chat(lambda: {"messages": turns(200_001)}),
    "tools": chat(lambda: {"tools": tools(1024, 200), "tool_choice": "required"}),
    "Responses items": Costly(RESPONSES, lambda: {"input": turns(200_001)}),
    "Responses metadata": Costly(
        RESPONSES, lambda: {"input": "a", "max_output_tokens": 3, "stream": True, "metadata": {"x": [0.1234567] * MB}}
    ),
    "Anthropic messages": chat(lambda: {"messages": turns(200_001)}, MESSAGES),
    "counting tokens": chat(lambda: {"messages": turns(1, "1" * 16 * MB)}, f"{MESSAGES}/count_tokens"),
    "tokenize": Costly("/tokenize", lambda: {"prompt": "\U000e0041" * MB, "return_token_strs": True}),
    "tokenize with no cut": Costly("/tokenize", lambda: {"prompt": "\u2003" * MB}),
    "detokenize": Costly("/detokenize", lambda: {"tokens": [LONG_TOKEN] * MB}),
}


def send(port: int, path: str, body: bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    return connection


class Sender(threading.Thread):
    """Sends one costly request, and throws its answer away."""

    def __init__(self, port: int, costly: Costly, body: bytes) -> None:
        super().__init__(daemon=True)
        self.port, self.costly, self.body = port, costly, body
        self.status, self.socket, self.has_left = "open", None, threading.Event()

    def run(self) -> None:
        try:
            with closing(send(self.port, self.costly.path, self.body)) as connection:
                self.socket = connection.sock
                if not self.costly.reads:
                    self.has_left.wait()
                    return
                response = connection.getresponse()
                while response.read(1 << 20):
                    pass
                self.status = self.status if self.has_left.is_set() else str(response.status)
        except (OSError, http.client.HTTPException):
            self.status = self.status if self.has_left.is_set() else "cut"

    def leave(self) -> None:
        self.has_left.set()
        with suppress(OSError, AttributeError):
            self.socket.shutdown(socket.SHUT_RDWR)


class TreeWatch(threading.Thread):
    """Samples the memory and CPU time of a process with its children."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self.root, self.is_over = psutil.Process(pid), threading.Event()
        self.peak_bytes = self.peak_pss = 0
        self._cpu_seconds: dict[int, float] = {}
        self._sample()
        self._cpu_before = sum(self._cpu_seconds.values())

    @property
    def cpu_seconds(self) -> float:
        return sum(self._cpu_seconds.values()) - self._cpu_before

    def run(self) -> None:
        for tick in itertools.count():
            self._sample(with_pss=tick % 10 == 0)  # PSS takes a walk over every page.
            if self.is_over.wait(0.05):
                break
        self._sample(with_pss=True)

    def _sample(self, *, with_pss: bool = False) -> None:
        total = shared_once = 0
        with suppress(psutil.Error):
            for process in (self.root, *self.root.children(recursive=True)):
                with suppress(psutil.Error):
                    total += process.memory_info().rss
                    shared_once += process.memory_full_info().pss if with_pss else 0
                    self._cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
        self.peak_bytes, self.peak_pss = max(self.peak_bytes, total), max(self.peak_pss, shared_once)


def bystand(port: int) -> tuple[bool, float]:
    """Whether one short completion succeeded, and how long it took."""
    start = time.monotonic()
    try:
        with closing(send(port, COMPLETIONS, BYSTANDER)) as connection:
            is_good = connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        is_good = False
    return is_good, time.monotonic() - start


def measure(port: int, pid: int, name: str, copies: int, seconds: float) -> bool:
    """Print the request's row, and say whether it is within the bounds."""
    body, watch = COSTLY[name].body(), TreeWatch(pid)
    senders = [Sender(port, COSTLY[name], body) for _ in range(copies)]
    for thread in (watch, *senders):
        thread.start()
    deadline, tries = time.monotonic() + seconds, []
    while time.monotonic() < deadline and any(sender.is_alive() for sender in senders):
        tries.append(bystand(port))
        time.sleep(0.05)
    for sender in senders:
        sender.leave()
    tries.append(bystand(port))  # Dropping a request is work too.
    watch.is_over.set()
    watch.join()
    statuses = sorted({sender.status for sender in senders})
    failures, worst = sum(not is_good for is_good, _ in tries), max(latency for _, latency in tries)
    passes = not failures and worst <= MAX_LATENCY_S and watch.peak_bytes <= MAX_MEMORY_BYTES
    passes &= not any(status.startswith("5") and status != "503" for status in statuses)
    figures = f"{failures:3} of {len(tries):<4}{worst:7.2f}{watch.cpu_seconds:7.1f}"
    figures += f"{watch.peak_bytes / MB:8.0f}{watch.peak_pss / MB:8.0f}"
    print(f"{name:28}{','.join(statuses):13}{figures}{'' if passes else '  FAILS'}", flush=True)
    return passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--port", type=int, help="of a server on this machine, in place of a model")
    parser.add_argument("--pid", type=int, help="of that server")
    parser.add_argument("--only", default="", help="a regular expression for the names to send")
    parser.add_argument("--copies", type=int, default=1, help="how many of each to send at once")
    parser.add_argument("--seconds", type=float, default=10, help="after which a request's client leaves")
    args, flags = parser.parse_known_args()
    if bool(args.model) == bool(args.port and args.pid):
        parser.error("give either a model, or --port and --pid")
    serve = ["prlimit", f"--data={DATA_LIMIT_BYTES}", "octavo", "serve", str(args.model), "--port", "{port}", *flags]
    with running(shlex.join(serve)) if args.model else nullcontext((args.port, args.pid)) as (port, pid):
        bystand(port)
        print(f"{'request':28}{'status':13}{'failures':11}{'worst s':>7}{'CPU s':>7}{'RSS MB':>8}{'PSS MB':>8}")
        names = [name for name in COSTLY if re.search(args.only, name)]
        results = [measure(port, pid, name, args.copies, args.seconds) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
