"""`octavo run-batch`, as older scripts for vLLM start it: with `python -m`."""

import sys

from octavo.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["run-batch", *sys.argv[1:]]))
