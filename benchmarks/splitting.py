"""The cost of splitting a model: ranks that divide some threads, against one process that has them all.

    python splitting.py [MODEL] [--flags '-tp 2'] [--both FLAGS] [--threads 2] [--workloads prefill,batch] [--rounds 3]

It prints compare.py's table, and then each process's memory once it has loaded. Needs Linux and psutil.
"""

import argparse
import shlex
import sys
from contextlib import ExitStack

import loadgen
import psutil
from compare import race, report
from servers import running

from octavo.cli.serve import parse_args


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--flags", default="--tensor-parallel-size 2", help="how to split")
    parser.add_argument("--both", default="", help="flags for both servers")
    parser.add_argument("--threads", type=int, default=2, help="of all ranks together")
    parser.add_argument("--workloads", default="prefill,batch")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    num_ranks = parse_args([args.model, *shlex.split(args.flags)])[0].num_ranks
    layouts = {"split": (args.flags, max(args.threads // num_ranks, 1)), "whole": ("", args.threads)}
    entrants, memory = [], []
    with ExitStack() as stack:
        for name, (flags, threads) in layouts.items():
            serve = (
                f"{sys.executable} -m octavo serve {args.model} --no-speculation --port {{port}} {args.both} {flags}"
            )
            port, pid = stack.enter_context(running(f"env OCTAVO_NUM_THREADS={threads} {serve}"))
            server = psutil.Process(pid)
            processes = {"server": server} | {f"rank {index}": rank for index, rank in enumerate(server.children())}
            memory += [(f"{name}, {role}", process.memory_info()) for role, process in processes.items()]
            entrants.append((name, args.workloads.split(","), loadgen.Client(port, args.model)))
        report(race(entrants, args.rounds))
    print("\n| MB after loading | resident | without libraries and other mapped files |\n|---|---|---|")
    for name, sizes in memory:
        print(f"| {name} | {sizes.rss / 1e6:.0f} | {(sizes.rss - sizes.shared) / 1e6:.0f} |")


if __name__ == "__main__":
    main()
