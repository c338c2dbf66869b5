"""The gpu back end's device for tests: the card, or Triton's interpreter, which tests/conftest.py then turns on."""

import os

import torch

from octavo.backends.gpu.kernels.kv_splits import KvSplits
from octavo.backends.gpu.opening import open_gpu
from octavo.backends.gpu.runtime.device import Gpu

ON_CARD = os.environ.get("TRITON_INTERPRET") != "1"
NARROW = torch.bfloat16 if ON_CARD else torch.float16
"""The 16-bit activations to test with. Only `interpreter.adjust` makes the interpreter get bfloat16 right."""


def make_gpu(dtype=torch.float32, *, batch_invariant=False) -> Gpu:
    return open_gpu(dtype, batch_invariant=batch_invariant)


def watch_plans(monkeypatch):
    """A list that gets, for each launch of attention, how many programs each sequence or token had for a KV head."""
    plans, merge = [], KvSplits.merge

    def watched(splits, *arguments):
        ends = splits.plan[4::2].cpu()
        plans.append(ends.diff(prepend=ends.new_zeros(1)).tolist())
        merge(splits, *arguments)

    monkeypatch.setattr(KvSplits, "merge", watched)
    return plans
