"""Shorthands for tests of the Python API."""

from octavo import SamplingParams


def greedy(max_tokens=8, **options):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, **options})


def ask(llm, prompt, params=None, **options):
    (output,) = llm.generate(prompt, params, use_tqdm=False, **options)
    return output


def answer(llm, prompt, params=None, **options):
    (completion,) = ask(llm, prompt, params, **options).outputs
    return completion
