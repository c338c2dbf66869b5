"""Runs loadgen's workloads on several servers in turn, and reports the first one's lead over the best of the others.

    python compare.py TOKENIZER 'octavo=octavo serve MODEL --no-speculation --port {port}' 'peer:single=COMMAND' ...

Peers do not speculate, so an Octavo server must say `--no-speculation`, or name a method.
A server may name the workloads that it takes part in, so a peer can enter once for each of its best settings. The
servers alternate on each workload, because a shared machine's speed drifts from minute to minute.
"""

import argparse
import re
import sys
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

import loadgen
from servers import running


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("servers", nargs="+", metavar="NAME[:WORKLOADS]=COMMAND")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with ExitStack() as stack:
        entrants = []
        for server in args.servers:
            label, command = server.split("=", 1)
            if "octavo serve" in command and not re.search(r"speculat|--spec-|\s-sc\b", command):
                parser.error(f"{label} would speculate, which its peers do not; give it --no-speculation")
            name, _, workloads = label.partition(":")
            client = loadgen.Client(stack.enter_context(running(command))[0], args.tokenizer)
            entrants.append((name, workloads.split(",") if workloads else list(loadgen.WORKLOADS), client))
        rates = race(entrants, args.rounds)
    report(rates)


def race(entrants: list[tuple[str, list[str], loadgen.Client]], rounds: int) -> dict[str, dict[str, list[float]]]:
    """Each entrant has a name, its workloads and a client."""
    for _, _, client in entrants:
        client.output_rate([client.prompt(40) for _ in range(2)], 8)  # loadgen's warm-up
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for workload in entrants[0][1] * rounds:
        for name, workloads, client in entrants:
            if workload in workloads:
                rates[name][workload].append(loadgen.WORKLOADS[workload](client))
                print(f"{workload} {name} {rates[name][workload][-1]:.1f}", file=sys.stderr, flush=True)
    return rates


def report(rates: dict[str, dict[str, list[float]]]) -> None:
    """A Markdown table of median tokens per second, and the ratio of medians with its range over the rounds."""
    own, *peers = rates.values()
    print("| tokens/s |", " | ".join(own), "|\n|" + "---|" * (len(own) + 1))
    for name, by_workload in rates.items():
        print(f"| {name} |", " | ".join(f"{median(by_workload[w]):.1f}" if w in by_workload else "" for w in own), "|")
    cells = []
    for workload, runs in own.items():
        best = max((peer[workload] for peer in peers if workload in peer), key=median, default=None)
        ratios = [ours / theirs for ours, theirs in zip(runs, best, strict=True)] if best else []
        cells.append(f"{median(runs) / median(best):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})" if best else "")
    print("| ratio to the best other |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
