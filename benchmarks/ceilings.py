"""Each of loadgen's workloads as a share of what the machine's ceilings allow, for a dense model.

    python ceilings.py roofline.json 'MODEL [FLAGS]' [--best] [single=RATE prefill=RATE ...]

A step reads the weights and its sequences' caches once, and multiplies at the peak of the fastest instructions for its
format; it takes the longer of the two. Attention is int16, as the cache is. All other work counts as free. The ceilings
are roofline.c's medians, or with `--best` its best runs.
"""

import argparse
import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from octavo import LLM
from octavo.checkpoint.source import ModelSource
from octavo.cli.serve import parse_args
from octavo.core.memory import bytes_per_token


@dataclass(frozen=True)
class Work:
    """Each is the time that the machine's ceilings allow."""

    weights: float
    row: float
    """The products of one token, less the head's."""
    head: float
    cached_token: float
    """Reading its keys and values."""
    pair: float
    """Attention's products, for one query and one key."""

    def prompts(self, count: int, length: int, context: int = 0) -> float:
        products = count * (length * (self.row + (context + length / 2) * self.pair) + self.head)
        return max(self.weights, products)

    def decoding(self, users: int, context: int, steps: int, shared: int = 0) -> float:
        context += steps // 2
        reading = self.weights + (shared + users * (context - shared)) * self.cached_token
        return steps * max(reading, users * (self.row + self.head + context * self.pair))

    def ceilings(self) -> dict[str, float]:
        agents = self.prompts(1, 768) + self.prompts(8, 32, 768) + self.decoding(8, 800, 63, shared=768)
        return {
            "single": 127 / self.decoding(1, 32, 127),
            "prefill": 1024 / self.prompts(1, 1024),
            "batch": 16 * 96 / (self.prompts(16, 32) + self.decoding(16, 32, 95)),
            "long": 63 / self.decoding(1, 4096, 63),
            "agents": 8 * 64 / agents,
        }


def measure_work(flags: list[str], config: dict[str, int], peaks: dict[str, float]) -> Work:
    info = LLM(**{name: value for name, value in vars(parse_args(flags)[0]).items() if name in FLAGS}).llm_engine.info
    int16 = max(peaks.get("int16", peaks["float32"]), peaks.get("int16_folded", 0))
    matrix = peaks.get("matrix_int8", 0)
    if (dtype := info.model.weight_dtype).startswith("int"):
        ways = ["int8", "int8_in_pairs", *["int4_folded"] * (dtype in ("int4", "int5"))]
        products = max(matrix, int16, *(peaks.get(way, 0) for way in ways))
    else:
        products = max(matrix / 4, int16) if "int16" in peaks else int16
    head = config["vocab_size"] * config["hidden_size"]
    tables = 1 if config.get("tie_word_embeddings") else 2
    return Work(
        weights=info.loaded_weight_bytes / peaks["read_gb"],
        row=2 * (info.model.num_parameters - tables * head) / products,
        head=2 * head / products,
        cached_token=bytes_per_token(info.model.states) / peaks["read_gb"],
        pair=4 * config["hidden_size"] * config["num_hidden_layers"] / int16,
    )


FLAGS = ("model", "quantization", "dtype", "kv_cache_dtype")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("roofline", type=Path)
    parser.add_argument("model", help="with any of --quantization, --dtype and --kv-cache-dtype")
    parser.add_argument("rates", nargs="*", metavar="WORKLOAD=RATE")
    parser.add_argument("--config", help="the model whose config.json gives the shapes, if this one is a GGUF file")
    parser.add_argument("--best", action="store_true")
    args = parser.parse_intermixed_args()
    peaks = {name: runs[not args.best] * 1e9 for name, runs in json.loads(args.roofline.read_text()).items()}
    flags = shlex.split(args.model)
    config = json.loads((ModelSource(args.config or flags[0]).metadata_folder() / "config.json").read_text())
    rates = dict(rate.split("=") for rate in args.rates)
    for workload, ceiling in measure_work(flags, config, peaks).ceilings().items():
        share = f"{float(rates[workload]) / ceiling:6.0%}" if workload in rates else ""
        print(f"{workload:8}{ceiling:8.1f} tokens/s{share}")


if __name__ == "__main__":
    main()
