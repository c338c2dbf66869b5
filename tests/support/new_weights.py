"""Two checkpoints of one tiny model, as before and after some training, and the bits that an engine gives."""

import shutil
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import save_file

from octavo import LLM, SamplingParams
from octavo.engine.engine import Engine
from tests.support.families import write_family
from tests.support.tiny_adapters import read_checkpoint

VOCAB = 300
PROMPT = [(7 * index) % 290 + 4 for index in range(70)]
"""It fills two blocks, so a second request finds them in the cache."""
SETTINGS = {"skip_tokenizer_init": True, "max_model_len": 256}


def write_pair(folder, family="llama", **changes):
    old = write_family(folder / "old", family, vocab_size=VOCAB, **changes)
    return old, write_like(old, folder / "new", trained(read_checkpoint(old)))


def trained(tensors, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: tensor
        if tensor.dtype.kind in "iu"
        else (tensor * rng.uniform(0.7, 1.3, tensor.shape)).astype(tensor.dtype)
        for name, tensor in sorted(tensors.items())
    }


def write_like(model, folder, tensors):
    shutil.copytree(model, folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def start(model, **settings):
    return LLM(model, **SETTINGS | settings)


def bits(llm, prompt=PROMPT, max_tokens=6, **options):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=3, ignore_eos=True)
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False, **options)[0].outputs


@contextmanager
def one_step_only(engine):
    """An `AsyncLLM` pauses after its next step, with its requests kept. Gives an event that is set in that step."""
    step, has_stepped = Engine.step, threading.Event()

    def step_and_freeze(self):
        engine._replicas.pause(freeze=True)
        has_stepped.set()
        return step(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "step", step_and_freeze)
        yield has_stepped
