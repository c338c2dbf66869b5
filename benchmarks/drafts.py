"""What a draft gains on greedy chats: one server with it and one with `--no-speculation`, in alternating runs.

    python drafts.py [--model MODEL] [--config '{"model": DRAFT, "quantization": "int8"}'] [--rounds 3]

By default SmolLM2-1.7B answers, with the 135M as its draft. Rates are medians. A chat's rate runs from its first token
to its last, and both servers must give the same text.
"""

import argparse
import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

import loadgen
from servers import running

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
PASSAGE = (
    "The harbour of Port Ellen freezes in only one winter out of ten, and the fishermen keep a list of those years on "
    "the wall of the chandlery. When it happens, Marta walks out along the breakwater each morning to measure the ice "
    "with an iron rod. She writes the thickness in a green notebook that belonged to her father, who was harbour "
    "master for thirty years. Nobody has asked her to do this, and nobody reads the figures, but Marta says that a "
    "record is worth keeping only if it has no gaps. In the spring she oils the rod and hangs it behind the door."
)
COPYING = {
    "copy": f"Repeat the following text exactly, word for word.\n\n{PASSAGE}",
    "edit": f'Rewrite the following text, replacing the name "Marta" with "Ingrid". Change nothing else.\n\n{PASSAGE}',
}
CHATS = {
    "explain": "Explain how a refrigerator keeps food cold.",
    "code": "Write a Python function that merges two sorted lists, and explain it.",
    "advice": "I have a job interview tomorrow. How should I prepare?",
    "story": "Write a short story about a lighthouse keeper.",
}
NEW_TOKENS = 128

Run = Callable[[loadgen.Client], tuple[float, str]]


def chat(prompt: str, client: loadgen.Client) -> tuple[float, str]:
    body = {"model": client.model, "messages": [{"role": "user", "content": prompt}], "temperature": 0}
    timing = client.http.timed("/v1/chat/completions", body | {"max_tokens": NEW_TOKENS})
    return (timing.output_tokens - 1) / (timing.done - timing.arrivals[0]), timing.text


@contextmanager
def pair(model: str, config: dict[str, object], flags: str) -> Iterator[list[loadgen.Client]]:
    command = f"{sys.executable} -m octavo serve {model} --port {{port}} {flags}"
    drafting = f"{command} -sc {shlex.quote(json.dumps(config))}"
    with running(f"{command} --no-speculation") as plain, running(drafting) as speculating:
        clients = [loadgen.Client(port, model) for port, _ in (plain, speculating)]
        for client in clients:
            client.output_rate([client.prompt(40) for _ in range(2)], 8)  # loadgen's warm-up
        yield clients


def draft_counts(client: loadgen.Client) -> list[float]:
    lines = client.http.get("/metrics").decode().splitlines()
    names = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft"))
    return [next(float(line.split()[-1]) for line in lines if line.startswith(name)) for name in names]


def compare(name: str, run: Run, clients: list[loadgen.Client], rounds: int) -> None:
    rates: list[list[float]] = [[], []]
    before = draft_counts(clients[1])
    for index in range(rounds):
        texts = set()
        for side in (index % 2, 1 - index % 2):
            rate, text = run(clients[side])
            rates[side].append(rate)
            texts.add(text)
        if len(texts) > 1:
            raise SystemExit(f"{name}: the outputs differ: {texts}")
    accepted, drafted = (now - then for now, then in zip(draft_counts(clients[1]), before, strict=True))
    ratios = [on / off for off, on in zip(*rates, strict=True)]
    print(
        f"| {name} | {median(rates[0]):.1f} | {median(rates[1]):.1f} | {median(ratios):.2f}x "
        f"({min(ratios):.2f}-{max(ratios):.2f}) | {accepted:.0f} of {drafted:.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--config", type=json.loads, default={"model": SMALL}, help="for --speculative-config")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flags", default="", help="for both servers")
    args = parser.parse_args()

    print("| tokens/s | without | with | ratio | drafts accepted |\n|---|---|---|---|---|")
    with pair(args.model, args.config, args.flags) as clients:
        for name, prompt in CHATS.items():
            compare(name, partial(chat, prompt), clients, args.rounds)


if __name__ == "__main__":
    main()
