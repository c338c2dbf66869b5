"""What a format costs in quality: its mean KL divergence from float32, over every position of a text.

    python quality.py MODEL [--octavo 'FLAGS']... [--llama FILE.gguf]... [--text FILE] [--reference FILE.npy]

`--octavo` takes flags of `octavo serve`, which may begin with another model, such as a GGUF file. `--llama` runs a file
through llama.cpp's own kernels, on the same tokens. That needs llama-cpp-python, which loads another build of llama.cpp
if LLAMA_CPP_LIB_PATH names its folder. `--reference` keeps the float32 logits between runs on one model and
text. The text is by default the start of the Python manual's topics. `int4`'s widths were chosen on quality.txt.
"""

import argparse
import json
import os
import shlex
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from octavo.backends.base import Batch
from octavo.backends.select import create_backend
from octavo.checkpoint.source import ModelSource
from octavo.cli.serve import parse_args
from octavo.core.cache_layout import lay_out_cache
from octavo.core.host import usable_cores
from octavo.loading.model_spec import ModelSpec
from octavo.models.ops import Ops
from octavo.runner.stage import Stage

CHUNK, BLOCK = 256, 32
Logits = NDArray[np.float32]


def octavo_logits(argv: list[str], tokens: list[int]) -> tuple[Logits, int]:
    """Also the bytes of the weights."""
    args = parse_args(argv)[0]
    with closing(create_backend(args)) as backend:
        spec = ModelSpec(args)
        states = spec.describe(backend.cache_dtype).states
        groups = lay_out_cache(states, BLOCK).groups
        width = max(-(-len(tokens) // group.block_size) for group in groups)
        tables = np.arange(len(groups) * width, dtype=np.int32).reshape(len(groups), 1, width)
        model = Stage(spec.load(backend)[0], Ops(backend))
        cache, chunks = backend.allocate_cache(lay_out_cache(states, BLOCK, tables.size)), []
        for start in range(0, len(tokens), CHUNK):
            ids = np.int32(tokens[start : start + CHUNK])
            rows = np.arange(len(ids), dtype=np.int32)
            batch = backend.upload(Batch(ids, rows + start, np.int32([0, len(ids)]), tables, rows))
            chunks.append(backend.to_host(model.logits(model.forward(cache, batch))).copy())
        return np.concatenate(chunks), backend.loaded_bytes()


def llama_logits(path: str, tokens: list[int]) -> tuple[Logits, int]:
    import llama_cpp

    threads = int(os.environ.get("OCTAVO_NUM_THREADS") or usable_cores())
    settings = {"n_ctx": len(tokens), "n_threads_batch": threads, "logits_all": True, "flash_attn": True}
    with closing(llama_cpp.Llama(path, verbose=False, **settings)) as llama:
        llama.eval(tokens)
        return llama.scores[: len(tokens)], llama_cpp.llama_model_size(llama.model)


def compare(reference: Logits, logits: Logits, tokens: list[int]) -> dict[str, float]:
    divergences, losses = [], []
    for position, next_token in enumerate(tokens[1:]):
        expected, found = _logprobs(reference[position]), _logprobs(logits[position])
        divergences.append(np.exp(expected) @ (expected - found))
        losses.append(-found[next_token])
    figures = {
        "mean_kl": np.mean(divergences),
        "standard_error": np.std(divergences) / np.sqrt(len(divergences)),
        "median_kl": np.median(divergences),
        "p99_kl": np.quantile(divergences, 0.99),
        "same_top_token": np.mean(reference[:-1].argmax(1) == logits[:-1].argmax(1)),
        "perplexity": np.exp(np.mean(losses)),
    }
    return {name: float(f"{value:.4g}") for name, value in figures.items()}


def _logprobs(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--octavo", action="append", default=[], metavar="FLAGS")
    parser.add_argument("--llama", action="append", default=[], metavar="FILE")
    parser.add_argument("--text", type=Path, metavar="FILE")
    parser.add_argument("--tokens", type=int, default=4096, help="the most to read")
    parser.add_argument("--reference", type=Path, metavar="FILE")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(ModelSource(args.model).metadata_folder() / "tokenizer.json"))
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    tokens = tokenizer.encode(text).ids[: args.tokens]
    if args.reference and args.reference.exists():
        reference = np.load(args.reference, mmap_mode="r")
    else:
        reference = octavo_logits([args.model, "--dtype", "float32"], tokens)[0]
        if args.reference:
            np.save(args.reference, reference)

    def report(run: str, logits: Logits, weight_bytes: int) -> None:
        sizes = {"tokens": len(tokens), "weight_mib": round(weight_bytes / 2**20, 1)}
        print(json.dumps({"run": run} | sizes | compare(reference, logits, tokens)), flush=True)

    for flags in args.octavo:
        argv = shlex.split(flags)
        names_model = bool(argv) and not argv[0].startswith("-")
        report(f"octavo {flags}", *octavo_logits(argv if names_model else [args.model, *argv], tokens))
    for path in args.llama:
        report(f"llama.cpp {path}", *llama_logits(path, tokens))


if __name__ == "__main__":
    main()
