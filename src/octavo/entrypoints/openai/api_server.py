"""`octavo serve`, as older scripts for vLLM start it: with `python -m`."""

import sys

from octavo.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["serve", *sys.argv[1:]]))
