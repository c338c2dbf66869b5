"""`octavo serve`, as older scripts for vLLM start it: with `python -m`."""

import sys

from octavo.cli.main import main


def _model_first(words: list[str]) -> list[str]:
    """Here --model is the usual spelling, which `octavo serve` would remark on."""
    for index, word in enumerate(words):
        if word.startswith("--model="):
            return [word.removeprefix("--model="), *words[:index], *words[index + 1 :]]
        if word == "--model" and index + 1 < len(words) and not words[index + 1].startswith("-"):
            return [words[index + 1], *words[:index], *words[index + 2 :]]
    return words


if __name__ == "__main__":
    raise SystemExit(main(["serve", *_model_first(sys.argv[1:])]))
