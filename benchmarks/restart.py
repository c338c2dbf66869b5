"""The time to the first token of a long prompt: computed, and then read from `--prefix-cache-dir` after a restart.

    python restart.py [--model MODEL] [--tokens 8000] [FLAG OF octavo serve ...]

The files are dropped from the system's page cache before the restart, where that can be done, so the disk is read.
"""

import argparse
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import loadgen
from servers import running


def first_token(command: str, tokenizer: str, num_tokens: int) -> tuple[float, str]:
    with running(command) as (port, process_id):
        client = loadgen.Client(port, tokenizer)
        client.complete(client.prompt(40), 2)
        timing = client.complete(client.text[:num_tokens], 16, temperature=0)
        os.kill(process_id, signal.SIGTERM)  # A clean end finishes the writes.
        os.waitid(os.P_PID, process_id, os.WEXITED | os.WNOWAIT)
    return timing.arrivals[0] - timing.sent, timing.text


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000)
    args, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory(dir=".") as folder:  # The system's own may be in memory.
        serve = [sys.executable, "-m", "octavo", "serve", args.model, "--prefix-cache-dir", folder, *flags]
        command = shlex.join(serve) + " --port {port}"
        computed, text = first_token(command, args.model, args.tokens)
        files = list(Path(folder).glob("*/*"))
        drop_from_page_cache(files)
        restored, restored_text = first_token(command, args.model, args.tokens)
        megabytes = sum(path.stat().st_size for path in files) / 1e6
    if restored_text != text:
        raise SystemExit(f"The outputs differ: {text!r} and {restored_text!r}")
    print(f"{args.tokens} tokens, {megabytes:.0f} MB: computed in {computed:.2f} s, and restored in {restored:.2f} s")
    print(f"{computed / restored:.1f}x")


if __name__ == "__main__":
    main()
