"""TRL's GRPO trains under `octavo run`, and the served weights follow the trainer's."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from octavo import LLM, SamplingParams
from octavo.checkpoint.source import ModelSource
from tests.support.server_process import ServerProcess

PROMPT = "Once upon a time there was a small owl."
FLAGS = ["--max-model-len", "64", "--logprobs-mode", "processed_logprobs"]
FLAGS += ["--weight-transfer-config", '{"backend": "nccl"}']
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}


@pytest.mark.full
@pytest.mark.parametrize("mode", ["colocated", "sleeping", "server"])
def test_grpo_trains(mode, smollm, tiny_model, tmp_path):
    sleeps = mode == "sleeping"
    model = ModelSource(smollm).metadata_folder() if sleeps else tiny_model("llama")
    script = Path(__file__).with_name("grpo.py")
    command = [sys.executable, "-m", "octavo", "run", script, model, tmp_path, str(sleeps), PROMPT]
    with ServerProcess(model, *FLAGS, env=DEV_MODE) if mode == "server" else nullcontext() as server:
        command.append(server.ready().url if server else "")
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
        done = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])

    fresh = LLM(tmp_path, max_model_len=64, logprobs_mode="processed_logprobs")
    [output] = fresh.generate(PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    assert seen["after"] == [at[token].logprob for token, at in scored]
    # At each step, TRL compares the logprobs that came with the samples with its own model's.
    gaps = [step["sampling/sampling_logp_difference/max"] for step in seen["log"]]
    moved = max(abs(after - before) for after, before in zip(seen["after"], seen["before"], strict=True))
    print(f"The logprobs moved by up to {moved:.3g}, and the steps' largest gaps were {gaps}.")
    assert len(gaps) == 3 and max(gaps) < moved / 4
    (tmp_path / "model.safetensors").unlink()
