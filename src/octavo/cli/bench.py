"""`octavo bench`: throughput and latency of any OpenAI-compatible server."""

import json
import logging
import math
import os
import random
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from octavo.cli.bench_client import Client, Timing
from octavo.cli.bench_report import format_table, summarise
from octavo.cli.flags import build, flags_of, format_help
from octavo.cli.grammar import parse, wants_help
from octavo.cli.http_client import RequestError
from octavo.core.engine_args import option
from octavo.core.errors import OctavoError, ValidationError

logger = logging.getLogger(__name__)

USAGE = "usage: octavo bench [serve] [URL] [FLAG ...]\n\nMeasure any OpenAI-compatible server, given only its URL."
# Each is one token in the common vocabularies, so a prompt's length is about right without the model's tokenizer.
WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work night point home water room mother area money story fact
month book eye job word business issue side kind head house service friend father power hour game line end member law
car city name team minute idea body back face level office door health person art war history party result change"""


@dataclass(frozen=True)
class BenchArgs:
    base_url: str | None = option(None, "The server's URL, in place of --host and --port.")
    host: str = option("127.0.0.1", "The server's host.")
    port: int = option(8000, "The server's port.")
    endpoint: str | None = option(None, "/v1/completions or /v1/chat/completions; unset, the first that answers.")
    backend: Literal["vllm", "openai", "openai-chat"] | None = option(None, "openai-chat selects the chat endpoint.")
    model: str | None = option(None, "The model to ask for; unset, the first in /v1/models.")
    api_key: str | None = option(None, "A bearer token, in place of OPENAI_API_KEY.")
    dataset_name: Literal["random"] = option("random", "Prompts are random words.")
    num_prompts: int = option(16, "How many requests to measure.")
    max_concurrency: int | None = option(None, "The most requests in flight; unset, no limit.")
    request_rate: float = option(math.inf, "Requests a second, as a Poisson process; inf sends them all at once.")
    random_input_len: int = option(128, "Words in a prompt, each about one token.", size=True)
    random_output_len: int = option(64, "Tokens to ask for.", size=True)
    ignore_eos: bool | None = option(None, "Make every answer run to full length; unset, on if the server takes it.")
    seed: int | None = option(None, "Fixes the prompts and arrivals; unset, they are new, so that no cache has them.")
    json: bool = option(False, "Print JSON in place of the table.")

    def __post_init__(self) -> None:
        for name in ("num_prompts", "max_concurrency", "request_rate", "random_input_len", "random_output_len"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValidationError(f"--{name.replace('_', '-')} must be above 0, not {value}.", name)


ALIASES = {
    "--base-url": ("--url",),
    "--max-concurrency": ("--concurrency",),
    "--random-input-len": ("--input-len",),
    "--random-output-len": ("--output-len",),
}


def run(argv: Sequence[str]) -> int:
    flags = flags_of(BenchArgs, ALIASES)
    if wants_help(argv):
        print(format_help(USAGE, {"flags": flags}))
        return 0
    values, urls = parse(argv[1:] if argv and argv[0] == "serve" else argv, flags)
    args = build(BenchArgs, values)
    urls += [args.base_url] if args.base_url else []
    if len(urls) > 1:
        raise ValidationError(f"Give one URL, not {' and '.join(urls)}.")
    if urls and urls[0] in ("latency", "throughput", "startup", "sweep"):
        raise ValidationError(f"There is no `bench {urls[0]}`; start a server, and give `octavo bench` its URL.")
    host = f"[{args.host}]" if ":" in args.host else args.host
    url = urls[0] if urls else f"http://{host}:{args.port}"
    client = Client(url, args.api_key or os.environ.get("OPENAI_API_KEY"))

    args = _warm_up(client, replace(args, model=args.model or _find_model(client, url)))
    started = time.perf_counter()
    outcomes = _measure(client, args)
    result = {"model_id": args.model, "endpoint": args.endpoint} | summarise(outcomes, time.perf_counter() - started)
    print(json.dumps(result, indent=2) if args.json else format_table(result))
    return 1 if result["failed"] else 0


def _find_model(client: Client, url: str) -> str:
    try:
        return client.first_model()
    except RequestError as error:
        remedy = "pass --api-key" if error.status in (401, 403) else "check the URL, or name one with --model"
        raise OctavoError(f"Cannot list the models at {url} ({error}); {remedy}.") from None


def _warm_up(client: Client, args: BenchArgs) -> BenchArgs:
    """Send a short request that isn't measured, and settle what was left unset by what the server takes."""
    named = args.endpoint or client.endpoint or ("/v1/chat/completions" if args.backend == "openai-chat" else None)
    candidates = [
        replace(args, endpoint="/" + endpoint.lstrip("/"), ignore_eos=ignore_eos)
        for endpoint in ([named] if named else ["/v1/completions", "/v1/chat/completions"])
        for ignore_eos in ([True, False] if args.ignore_eos is None else [args.ignore_eos])
    ]
    for candidate in candidates:
        outcome = _send(client, replace(candidate, random_output_len=1), "Hello")
        if isinstance(outcome, Timing):
            if args.ignore_eos is None and not candidate.ignore_eos:
                logger.warning("The server refuses ignore_eos, so answers may be shorter than asked.")
            return candidate
        if outcome.status not in (400, 404, 405, 422, 501):
            break
    return candidates[0]


def _send(client: Client, args: BenchArgs, prompt: str) -> Timing | RequestError:
    assert args.endpoint is not None
    body: dict[str, Any] = {"model": args.model, "max_tokens": args.random_output_len, "stream": True}
    body["stream_options"] = {"include_usage": True}
    if args.ignore_eos:
        body["ignore_eos"] = True
    if args.endpoint.rstrip("/").endswith("chat/completions"):
        body["messages"] = [{"role": "user", "content": prompt}]
    else:
        body["prompt"] = prompt
    try:
        return client.stream(args.endpoint, body)
    except RequestError as error:
        return error


def _measure(client: Client, args: BenchArgs) -> list[Timing | RequestError]:
    rng, words = random.Random(args.seed), WORDS.split()
    slots = threading.Semaphore(args.max_concurrency or args.num_prompts)
    outcomes: list[Timing | RequestError] = []

    def request(prompt: str) -> None:
        try:
            outcomes.append(_send(client, args, prompt))
        finally:
            slots.release()

    threads, due = [], time.perf_counter()
    for _ in range(args.num_prompts):
        prompt = " ".join(rng.choices(words, k=args.random_input_len))
        time.sleep(max(0.0, due - time.perf_counter()))
        slots.acquire()
        # Daemons, unlike a pool's threads, don't keep Ctrl-C waiting for their answers.
        threads.append(threading.Thread(target=request, args=(prompt,), daemon=True))
        threads[-1].start()
        due += rng.expovariate(args.request_rate)
    for thread in threads:
        thread.join()
    return outcomes
