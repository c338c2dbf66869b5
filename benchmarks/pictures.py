"""Pictures with SmolVLM-256M: time to first token beside transformers and llama.cpp, and memory over many pictures.

    python pictures.py race [--llama-cpp CHECKOUT] [--size 2048x1536] [--rounds 3] [ENGINE ...]
    python pictures.py memory [--count 1000]

In the race, each round draws a new picture, and every engine gets the same PNG and two questions about it. With sides
that are multiples of 512 and a longest of 2048, no engine resizes the tiles. The picture is grainy all over, so no tile
repeats. transformers runs in float32. llama.cpp runs in F16, on files that its checkout's converter makes in --files,
with the server in its build/bin. The converter needs sentencepiece. The engines take turns, because a shared machine's
speed drifts.

For memory, the model is shrunk and random, and its KV cache and the cache of resized pictures are small, so that they
fill early. The cache of the tower's outputs has its default size.
"""

import argparse
import base64
import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from servers import running

from octavo.checkpoint.source import ModelSource

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
OCTAVO = f"{sys.executable} -m octavo serve {MODEL} --host 127.0.0.1 --port {{port}}"
QUESTIONS = {"new picture": "What word is written in the image?", "second question": "What colour is the text?"}
WORDS = ("HARBOUR", "LANTERN", "MEADOW", "VIOLIN")
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "scale_factor": 2,
    "vision_config": {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1, "patch_size": 32},
}

Ask = Callable[[bytes, str], tuple[str, int]]
"""From a PNG and a question to the first token, and the prompt's length."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    racing = commands.add_parser("race")
    racing.add_argument("engines", nargs="*", default=["octavo", "transformers", "llama.cpp"])
    racing.add_argument("--llama-cpp", type=Path, default=Path("llama.cpp"))
    racing.add_argument("--files", type=Path, default=Path(tempfile.gettempdir()) / "smolvlm-gguf")
    racing.add_argument("--size", default="2048x1536")
    racing.add_argument("--rounds", type=int, default=3, help="0 only makes the files and starts the engines")
    racing.set_defaults(run=race)
    memory = commands.add_parser("memory")
    memory.add_argument("--count", type=int, default=1000)
    memory.set_defaults(run=watch_memory)
    args = parser.parse_args()
    args.run(args)


def race(args: argparse.Namespace) -> None:
    width, height = map(int, args.size.split("x"))
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        entrants = {engine: start(engine, args, stack) for engine in args.engines}
        for number in range(args.rounds):
            picture = draw(width, height, number)
            for engine, ask in entrants.items():
                for label, question in QUESTIONS.items():
                    if engine == "transformers" and label != "new picture":  # It keeps nothing between calls.
                        continue
                    begun = time.perf_counter()
                    token, length = ask(picture, question)
                    seconds[engine, label].append(taken := time.perf_counter() - begun)
                    print(f"{engine}, {label}: {taken:.3f} s, {length} tokens, {token!r}", file=sys.stderr, flush=True)
    for (engine, label), times in seconds.items():
        print(f"{engine:14}{label:18}{median(times):8.3f} s  ({min(times):.3f} to {max(times):.3f})")


def start(engine: str, args: argparse.Namespace, stack: ExitStack) -> Ask:
    """Warmed up with text."""
    if engine == "transformers":
        return open_transformers()
    port, _ = stack.enter_context(running(OCTAVO if engine == "octavo" else llama_server(args.llama_cpp, args.files)))
    post(port, [{"type": "text", "text": "Hello. " * 40}])
    return partial(ask_server, port)


def draw(width: int, height: int, seed: int) -> bytes:
    grain = np.random.default_rng(seed).integers(224, 256, (height // 4, width // 4, 3), np.uint8)
    image = Image.fromarray(grain).resize((width, height), Image.Resampling.NEAREST)
    font = ImageFont.load_default(min(width // 7, height // 2))
    ImageDraw.Draw(image).text((width / 2, height / 2), WORDS[seed % len(WORDS)], "navy", font, anchor="mm")
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def ask_server(port: int, picture: bytes, question: str) -> tuple[str, int]:
    url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    return post(port, [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}])


def post(port: int, content: list[dict[str, Any]]) -> tuple[str, int]:
    body = {"model": MODEL, "messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    address, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(address, json.dumps(body).encode(), headers)) as response:
        reply = json.load(response)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def model_folder() -> Path:
    return ModelSource(MODEL).weight_files()[0].parent


def llama_server(checkout: Path, files: Path) -> str:
    model, tower = files / "model.gguf", files / "mmproj-model.gguf"
    files.mkdir(exist_ok=True)
    for path, options in ((model, []), (tower, ["--mmproj"])):
        if not path.exists():
            convert = [sys.executable, checkout / "convert_hf_to_gguf.py", model_folder(), "--outtype", "f16"]
            subprocess.run([*convert, *options, "--outfile", path], check=True)
    command = [checkout / "build/bin/llama-server", "-m", model, "--mmproj", tower, "-t", os.cpu_count(), "-c", 4096]
    return f"{shlex.join(map(str, command))} -np 1 --host 127.0.0.1 --port {{port}}"


def open_transformers() -> Ask:
    import torch
    import transformers

    torch.set_num_threads(os.cpu_count() or 1)
    folder = model_folder()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder)

    @torch.inference_mode()
    def ask(picture: bytes, question: str) -> tuple[str, int]:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(picture))], return_tensors="pt")
        return processor.decode(model(**inputs, logits_to_keep=1).logits[0, -1].argmax()), inputs.input_ids.shape[1]

    with torch.inference_mode():
        model(torch.arange(80)[None])
    return ask


def watch_memory(args: argparse.Namespace) -> None:
    flags = f"--load-format dummy --hf-overrides {shlex.quote(json.dumps(TINY))} --kv-cache-memory-bytes 8M"
    flags += """ --mm-processor-kwargs '{"do_image_splitting": false, "size": {"longest_edge": 512}}'"""
    flags += " --mm-processor-cache-gb 0.05"
    with running(f"{OCTAVO} {flags}") as (port, process_id):
        for number in range(1, args.count + 1):
            ask_server(port, draw(128 + number % 50 * 4, 128, number), "What is this?")
            if number % max(args.count // 10, 1) == 0:
                print(f"{number:6} pictures {resident_bytes(process_id) / 2**20:8.1f} MiB", flush=True)


def resident_bytes(process_id: int) -> int:
    """Of the server and its decoders, which are its children."""
    total = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if process_id in (int(path.parent.name), int(fields[1])):
                total += int(fields[21]) * os.sysconf("SC_PAGESIZE")
    return total


if __name__ == "__main__":
    main()
