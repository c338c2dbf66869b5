"""Holds a server of its own under many clients at once, a fifth of whom leave, stall or send rubbish.

    python benchmarks/soak.py [MODEL] [--minutes 10] [--clients 500] [FLAG OF octavo serve ...]

One more client sends costly.py's requests in turn, and another forces preemption. It exits with 1 unless every good
request got the answer that it gets alone, every bad one a 4xx, many sequences were preempted, memory stayed within
costly.py's bound and levelled off, and every block of the cache came back. It needs Linux.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import resource
import shlex
import socket
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from statistics import median

import psutil
from costly import COSTLY, MAX_MEMORY_BYTES
from servers import running

# The cache holds just one context, so it is soon all touched and stops adding to the memory.
SERVER_FLAGS = "--max-model-len 4096 --block-size 16 --num-gpu-blocks-override 256 --scheduling-policy priority"
SERVER_FLAGS += " --disable-uvicorn-access-log"
URGENT_SHARE = 0.15
# The most urgent request, whose prompt needs every block of the cache, so that whatever runs is preempted.
PREEMPTING = {"prompt": [500] * 4090, "max_tokens": 1, "priority": -2}
PREEMPTING_PAUSE_S = 15
"""Longer than it takes to compute the whole cache again, or good requests would starve."""
MIN_PREEMPTIONS_A_MINUTE = 20
PATIENCE_S = 300
COSTLY_STAY_S = 4
MEMORY_SLACK_MIB = 8
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
WORDS = re.findall(r"\w+", "the owl sat by a quiet river while three boats went past the old mill at night")
LONG_STREAM = {"prompt": "Once upon a time", "max_tokens": 96, "ignore_eos": True, "logprobs": 20, "stream": True}
RUBBISH = (
    b"{",
    b"[" * 50_000,
    b'{"prompt": "\xff"}',
    b'{"prompt": []}',
    b'{"prompt": [999999999]}',
    b'{"prompt": "x", "n": 100000000}',
    b'{"prompt": "x", "seed": 18446744073709551616}',
    b'{"prompt": "x", "logit_bias": {"-1": 5}}',
    b'{"prompt": "x", "model": "another"}',
    b'{"prompt": "x", "structured_outputs": {"regex": "([a-"}}',
    b'{"prompt": "%s"}' % (b" a" * 5000),
)


def post(path: str, body: dict | bytes, length: int | None = None) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data


def good_requests(count: int) -> list[tuple[str, dict]]:
    rng = random.Random(0)
    shared = " ".join(rng.choices(WORDS, k=70))
    requests = []
    for seed in range(count):
        text = rng.choice(("", shared)) + " " + " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
        body = {"max_tokens": rng.randint(1, 16), "temperature": rng.choice((0, 1)), "seed": seed}
        body |= {"n": rng.choice((1, 1, 1, 2)), "stop": rng.choice((None, ["."])), "return_token_ids": True}
        if seed % 6 == 0:
            schema = {"type": "array", "items": {"type": "string", "maxLength": 8 + seed}, "minItems": 2}
            body |= {"structured_outputs": {"json": schema}}
        chat = (CHAT, body | {"messages": [{"role": "user", "content": text}]})
        requests.append(rng.choice((chat, (COMPLETIONS, body | {"prompt": text}))))
    return requests


def choices_of(body: bytes, *, streamed: bool) -> dict[int, tuple]:
    """Each choice's text, tokens and finish reason. A stream's events are whole lines among its HTTP chunks."""
    events = re.findall(rb"^data: (\{.*)$", body, re.MULTILINE) if streamed else [body]
    choices: dict[int, tuple] = {}
    for event in events:
        for choice in json.loads(event)["choices"]:
            text, tokens, _ = choices.get(choice["index"], ("", [], None))
            text += choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            choices[choice["index"]] = (text, tokens + (choice.get("token_ids") or []), choice["finish_reason"])
    return choices


class Soak:
    def __init__(self, port: int, pid: int) -> None:
        self.port, self.pid = port, pid
        self.requests = good_requests(48)
        self.solo_answers: list[dict[int, tuple]] = []
        self.done: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()

    @asynccontextmanager
    async def sent(self, data: bytes, *, tiny_window: bool = False) -> AsyncIterator[asyncio.StreamReader]:
        with socket.socket() as connection:
            if tiny_window:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.setblocking(False)
            await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", self.port))
            reader, writer = await asyncio.open_connection(sock=connection, limit=1024 if tiny_window else 1 << 16)
            try:
                writer.write(data)
                yield reader
            finally:
                writer.transport.abort()
                await asyncio.sleep(0)  # The transport lets go of the socket on the loop's next turn.

    async def exchange(self, data: bytes) -> tuple[int, bytes]:
        async with self.sent(data) as reader:
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        return int(head.split()[1]), body

    async def answer(self, path: str, fields: dict) -> dict[int, tuple]:
        status, body = await self.exchange(post(path, fields))
        if status != 200:
            raise ValueError(f"status {status}")
        return choices_of(body, streamed=fields.get("stream", False))

    async def ask(self, rng: random.Random) -> None:
        index = rng.randrange(len(self.requests))
        path, fields = self.requests[index]
        salt = rng.choice((None, None, None, str(rng.random())))
        options = {"stream": rng.random() < 0.5, "cache_salt": salt, "priority": -int(rng.random() < URGENT_SHARE)}
        answer = await self.answer(path, fields | options)
        if answer != self.solo_answers[index]:
            raise ValueError(f"request {index} did not get its solo answer")

    async def leave(self, rng: random.Random) -> None:
        data = post(COMPLETIONS, LONG_STREAM | {"stream": rng.random() < 0.5, "n": rng.randint(1, 3)})
        async with self.sent(rng.choice((data, data, data[: rng.randrange(len(data))]))):
            await asyncio.sleep(rng.uniform(0, 5))

    async def stall(self, rng: random.Random) -> None:
        """Stop in the middle of the request, or wait for the first token and read no further."""
        data, midway = post(COMPLETIONS, LONG_STREAM), rng.random() < 0.5
        async with self.sent(data[: rng.randrange(len(data))] if midway else data, tiny_window=True) as reader:
            while not midway and b"data:" not in (line := await reader.read(512)) and line:
                pass
            await asyncio.sleep(rng.uniform(2, 10))

    async def send_rubbish(self, rng: random.Random) -> None:
        not_http, too_large = b"\x00" + rng.randbytes(200), post(COMPLETIONS, b"", length=1 << 40)
        bad_body = post(COMPLETIONS, rng.choice(RUBBISH))
        status, _ = await self.exchange(rng.choice((not_http, too_large, bad_body, bad_body)))
        if not 400 <= status < 500:
            raise ValueError(f"status {status}")
        await asyncio.sleep(rng.uniform(0, 2))

    async def client(self, number: int, deadline: float) -> None:
        rng = random.Random(number)
        while time.monotonic() < deadline:
            act = self.ask if number % 5 else rng.choice((self.leave, self.stall, self.send_rubbish))
            try:
                await asyncio.wait_for(act(rng), PATIENCE_S)
                self.done[act.__name__] += 1
            except (OSError, ValueError, LookupError) as error:
                self.failures[f"{act.__name__}: {error!r}"] += 1
                await asyncio.sleep(1)

    async def send_costly(self, bodies: dict[str, bytes], deadline: float) -> None:
        """Each is refused, answered, or left after a few seconds."""
        for name in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.cycle(bodies)):
            with suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(COSTLY_STAY_S), self.sent(post(COSTLY[name].path, bodies[name])) as reader:
                    if re.match(rb"HTTP/1.1 5(?!03)", status := await reader.readline()):
                        self.failures[f"{name}: {status!r}"] += 1
                    while await reader.read(1 << 20) if COSTLY[name].reads else await asyncio.sleep(1, True):
                        pass
            self.done["send_costly"] += 1

    async def force_preemption(self, deadline: float) -> None:
        """Leave as soon as the request has taken the others' blocks, as computing its prompt would add nothing."""
        while time.monotonic() + PREEMPTING_PAUSE_S < deadline:
            await asyncio.sleep(PREEMPTING_PAUSE_S)
            before, until = await self.metric("num_preemptions_total"), time.monotonic() + COSTLY_STAY_S
            async with self.sent(post(COMPLETIONS, PREEMPTING | {"cache_salt": str(until)})):
                while time.monotonic() < until and await self.metric("num_preemptions_total") == before:
                    await asyncio.sleep(0.1)
            self.done["force_preemption"] += 1

    async def metric(self, name: str) -> float:
        _, text = await self.exchange(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", text.decode(), re.MULTILINE)[1])

    def resident_mib(self) -> float:
        """Of the server and its helpers, with the pages that they share counted once."""
        server, total = psutil.Process(self.pid), 0
        for process in (server, *server.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total / 2**20

    async def check_at_rest(self) -> None:
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        for _ in range(20):
            if not (held := [name for name in gauges if await self.metric(name)]):
                return
            await asyncio.sleep(0.5)
        self.failures[f"not 0 with no client left: {', '.join(held)}"] += 1

    async def run(self, seconds: float, num_clients: int) -> dict:
        self.solo_answers = [await self.answer(*request) for request in self.requests]
        bodies = {name: costly.body() for name, costly in COSTLY.items()}
        deadline = time.monotonic() + seconds
        usual = (self.client(number, deadline) for number in range(num_clients))
        clients = asyncio.gather(self.send_costly(bodies, deadline), self.force_preemption(deadline), *usual)
        quarters: list[list[float]] = [[], [], [], []]
        while (left := deadline - time.monotonic()) > 0:
            quarters[int(4 * (1 - left / seconds))].append(self.resident_mib())
            await asyncio.sleep(0.5)
        await clients
        await self.check_at_rest()
        # A costly request's memory comes and goes, so growth shows in the medians, and the peaks are only bounded.
        levels, peaks = list(map(median, quarters)), list(map(max, quarters))
        if levels[3] > max(levels[:3]) + MEMORY_SLACK_MIB or levels[3] > levels[1] + 2 * MEMORY_SLACK_MIB:
            self.failures["the memory still grows"] += 1
        if max(peaks) * 2**20 > MAX_MEMORY_BYTES:
            self.failures["the memory passed its bound"] += 1
        if (preemptions := await self.metric("num_preemptions_total")) < MIN_PREEMPTIONS_A_MINUTE * seconds / 60:
            self.failures["too few sequences were preempted"] += 1
        if not self.done["ask"]:
            self.failures["no good request was answered"] += 1
        return {
            "done": self.done,
            "preemptions": preemptions,
            "median_mib_by_quarter": [round(level, 1) for level in levels],
            "peak_mib_by_quarter": [round(peak, 1) for peak in peaks],
            "failures": self.failures,
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=500)
    args, flags = parser.parse_known_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * args.clients + 100), hard))
    serve = shlex.join([sys.executable, "-m", "octavo", "serve", args.model, *SERVER_FLAGS.split(), *flags])
    seconds = 60 * args.minutes
    with running(f"{serve} --host 127.0.0.1 --port {{port}}") as (port, pid):
        report = asyncio.run(asyncio.wait_for(Soak(port, pid).run(seconds, args.clients), seconds + 2 * PATIENCE_S))
    print(json.dumps(report, indent=2))
    return int(bool(report["failures"]))


if __name__ == "__main__":
    sys.exit(main())
