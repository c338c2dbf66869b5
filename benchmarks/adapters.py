"""The cost of LoRA: loadgen's batch workload spread over four rank-16 adapters, against the base model alone.

    python adapters.py ibm-granite/granite-3.1-1b-a400m-instruct

The model is a Granite MoE. The adapters are random, in PEFT's layout. One set changes attention, and the other
the routed experts too. Needs `octavo` on the PATH, and safetensors.
"""

import argparse
import copy
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import loadgen
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from servers import running

RANK, ADAPTERS, USERS, PROMPT_TOKENS, NEW_TOKENS = 16, 4, 16, 32, 96


def write_adapter(folder: Path, config: dict, seed: int, *, experts: bool) -> None:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    keys = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    projections = {"q_proj": hidden, "k_proj": keys, "v_proj": keys, "o_proj": hidden}
    modules = {f"self_attn.{name}": (outputs, hidden, RANK) for name, outputs in projections.items()}
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": list(projections)}
    if experts:
        ranks = RANK * config["num_local_experts"]
        modules["block_sparse_moe.experts.base_layer"] = (2 * width, hidden, ranks)
        modules["block_sparse_moe.experts"] = (hidden, width, ranks)
        settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(config["num_hidden_layers"]):
        for module, (outputs, inputs, rank) in modules.items():
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight"
                tensors[name] = 0.01 * rng.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def batch_rate(client: loadgen.Client, models: list[str], new_tokens: int) -> float:
    users = [copy.copy(client) for _ in range(USERS)]
    for index, user in enumerate(users):
        user.model = models[index % len(models)]
    with ThreadPoolExecutor(USERS) as pool:
        timings = list(pool.map(lambda user: user.complete(user.prompt(PROMPT_TOKENS), new_tokens), users))
    return USERS * new_tokens / (max(t.done for t in timings) - min(t.sent for t in timings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    config = json.loads(Path(hf_hub_download(args.model, "config.json")).read_text())
    sets = {kind: [f"{kind}{index}" for index in range(ADAPTERS)] for kind in ("attention", "experts")}
    with tempfile.TemporaryDirectory() as folder:
        names = [name for members in sets.values() for name in members]
        for seed, name in enumerate(names):
            write_adapter(Path(folder, name), config, seed, experts=name in sets["experts"])
        modules = " ".join(f"{name}={folder}/{name}" for name in names)
        flags = f"--port {{port}} --enable-lora --max-loras {len(names)} --lora-modules {modules}"
        with running(f"octavo serve {args.model} --no-speculation {flags}") as (port, _):
            client = loadgen.Client(port, args.model)
            batch_rate(client, names, 2)  # fills the slots
            sets = {"base": [args.model], **sets}
            rounds = [{kind: batch_rate(client, sets[kind], NEW_TOKENS) for kind in sets} for _ in range(args.rounds)]
    for kind in sets:
        rates, shares = [each[kind] for each in rounds], [each[kind] / each["base"] for each in rounds]
        print(f"{kind}: {median(rates):.1f} tokens/s, {median(shares):.0%} ({min(shares):.0%}-{max(shares):.0%})")


if __name__ == "__main__":
    main()
