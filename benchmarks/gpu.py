"""The GPU yardstick: real models' shapes with random weights, as shares of what the card is measured to do.

    make bench-gpu
    python benchmarks/gpu.py [--profile] [--minutes 10] [CASE ...]

It downloads nothing. Each case runs in a process of its own, through the public API alone. A workload's floor is the
longer of its bytes over the measured bandwidth and its operations over the measured bfloat16 rate, and its share is
that floor over its time. The last table sets each figure beside its aim on an H100 or H200. The status is 1 if a case
failed or was not reached, and 0 otherwise, whether or not the aims are met.

`--profile` lists the kernels that took the time. `--smoke` only tries this script, with tiny models on the CPU.
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from servers import running

BASE = {"max_position_embeddings": 65536, "torch_dtype": "bfloat16", "tie_word_embeddings": False, "rms_norm_eps": 1e-5}
LLAMA = BASE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096}
LLAMA |= {"intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"head_dim": 128}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
# Qwen3-30B-A3B with 12 of its 48 layers, and the first three layers of DeepSeek-R1, which are dense.
MOE = BASE | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936}
MOE |= {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 12, "num_attention_heads": 32}
MOE |= {"num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
MOE |= {"moe_intermediate_size": 768}
MLA = BASE | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "vocab_size": 32000}
MLA |= {"hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 3, "first_k_dense_replace": 3}
MLA |= {"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512}
MLA |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "num_nextn_predict_layers": 0}
TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_experts": 8}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 128, "q_lora_rank": 128}

# A workload is (users, context) to decode, and no users means a prompt of that length. Each has its aim, if any.
FEW, PROMPT = [(1, 128), (32, 128)], (0, 2048)
DENSE = dict.fromkeys([*FEW, (32, 4096), (1, 32768)], 0.8) | {(256, 128): 0.6, PROMPT: 0.75, (0, 32768): 0.75}
PACKED = dict.fromkeys(FEW, 0.65) | {PROMPT: None}
CASES = {
    # The config, the bytes of a weight, the settings and the workloads. The server starts second, on compiled kernels.
    "dense": (LLAMA, 2, {}, DENSE),
    "http": (LLAMA, 2, {}, {}),
    "invariant": (LLAMA, 2, {"batch_invariant": True}, dict.fromkeys([*FEW, (256, 128), PROMPT])),
    "int4": (LLAMA | {"quantization_config": AWQ}, 0.52, {}, PACKED),
    "fp8": (LLAMA | {"quantization_config": FP8}, 1, {}, PACKED),
    "moe": (MOE, 2, {}, dict.fromkeys([*FEW, (256, 128), PROMPT], 0.6)),
    "mla": (MLA, 2, {}, dict.fromkeys([*FEW, (32, 4096), PROMPT, (0, 16384)], 0.6)),
}
CROWD = (256, 128)
SAMPLING = {
    "top-p": {"temperature": 0.8, "top_p": 0.95},
    "top-k and top-p": {"temperature": 0.8, "top_p": 0.95, "top_k": 40},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
    "logprobs": {"logprobs": 5},
}
STEPS, STREAMED_TOKENS, MAX_MODEL_LEN, PROMPT_TOKENS_A_RUN = 64, 256, 33000, 8192


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_ceilings(smoke):
    """Bytes a second, reading or copying, whichever is faster; and FLOPS in a large bfloat16 product."""
    import torch

    if not (smoke or torch.cuda.is_available()):
        sys.exit("This torch sees no GPU.")
    device, count, side = ("cpu", 1 << 16, 64) if smoke else ("cuda", 1 << 29, 8192)
    block, square = torch.ones(count, device=device), torch.randn(side, side, device=device, dtype=torch.bfloat16)
    copy = torch.empty_like(block)

    def each(work):
        def ten_times():
            for _ in range(10):
                work()
            if not smoke:
                torch.cuda.synchronize()

        return min(timed(ten_times) for _ in range(4)) / 10

    bandwidth = max(block.nbytes / each(block.sum), 2 * block.nbytes / each(lambda: copy.copy_(block)))
    flops = 2 * side**3 / each(lambda: square @ square)
    name = "No card" if smoke else torch.cuda.get_device_name()
    print(f"{name}: {bandwidth / 1e12:.2f} TB/s and {flops / 1e12:.0f} TFLOPS, as measured")
    return {"bandwidth": bandwidth, "flops": flops}


def work_of(config, weight_bytes, users, context):
    """The bytes and operations of one decoding step, or of one prompt."""
    hidden, heads, layers = config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]
    rows = users or context
    if latent := config.get("kv_lora_rank"):
        rank, rope, value = config["q_lora_rank"], config["qk_rope_head_dim"], config["v_head_dim"]
        key, entry = config["qk_nope_head_dim"] + rope, latent + rope
        attention = hidden * (rank + entry) + heads * (rank * key + latent * (key - rope + value) + value * hidden)
        per_pair = heads * (entry + latent if users else key + value)
    else:
        entry, per_pair = 2 * config["head_dim"] * config["num_key_value_heads"], 2 * config["head_dim"] * heads
        attention = hidden * (per_pair + entry)
    used = read = 3 * hidden * config["intermediate_size"]
    if experts := config.get("num_experts"):
        one, chosen = 3 * hidden * config["moe_intermediate_size"], config["num_experts_per_tok"]
        used, read = one * chosen, one * experts * (1 - (1 - chosen / experts) ** rows)  # If routing is even.
    head = config["vocab_size"] * hidden
    pairs = users * (context + STEPS / 2) if users else context**2 / 2
    moved = layers * (attention + read) * weight_bytes + 2 * head + 2 * layers * entry * (pairs if users else context)
    mlps = layers if users else layers - 1  # A prompt's last MLP is needed for one row only.
    return moved, 2 * (rows * (layers * attention + mlps * used) + max(users, 1) * head + layers * pairs * per_pair)


def label_of(users, context):
    return f"decode, {users} x {context}" if users else f"prefill, {context}"


def show_kernels(work):
    import torch

    with torch.profiler.profile() as profile:
        wall = timed(work)
    kernels = [row for row in profile.key_averages() if row.device_type == torch.autograd.DeviceType.CUDA]
    busy = sum(row.device_time_total for row in kernels)
    print(f"    the card is busy {busy / 1e6 / wall:.0%} of {wall * 1e3:.0f} ms")
    for row in sorted(kernels, key=lambda row: -row.device_time_total)[:7]:
        print(f"    {row.device_time_total / busy:4.0%} {row.count:6} x {row.device_time:8.1f} us  {row.key[:60]}")


class Case:
    """One model, in this process. It gathers the seconds of each workload, by its label."""

    def __init__(self, name, folder, args):
        self.config, self.weight_bytes, self.settings, self.workloads = CASES[name]
        if args.smoke:
            self.config = {key: TINY.get(key, value) for key, value in self.config.items()}
        self.name, self.folder, self.args, self.seconds = name, folder, args, {}
        self.backend = "cpu" if args.smoke else "gpu"
        Path(folder, "config.json").write_text(json.dumps(self.config))

    def scaled(self, size):
        return -(-size // 128) if self.args.smoke else size

    def prompts(self, count, length):
        return [random.choices(range(self.config["vocab_size"]), k=self.scaled(length)) for _ in range(count)]

    def generate(self, batch, count, **sampling):
        from octavo import SamplingParams

        params = SamplingParams(**{"temperature": 0, "max_tokens": count, "ignore_eos": True} | sampling)
        self.llm.generate(batch, params, use_tqdm=False)

    def decode(self, users, context, **sampling):
        """A step's seconds, and a way to run some more."""
        batch = self.prompts(self.scaled(users), context)
        self.generate(batch, 2, **sampling)  # From here on, the prompts are cached.
        short, long = (
            min(timed(lambda count=count: self.generate(batch, count, **sampling)) for _ in range(2))
            for count in (1, STEPS + 1)
        )
        return (long - short) / STEPS, lambda: self.generate(batch, STEPS + 1, **sampling)

    def prefill(self, context):
        batches = [self.prompts(max(PROMPT_TOKENS_A_RUN // context, 1), context) for _ in range(3)]
        seconds = min(timed(lambda: self.generate(batches.pop(), 1)) for _ in range(2))
        return seconds / len(batches[0]), lambda: self.generate(batches.pop(), 1)

    def note(self, label, tokens, seconds, again=None):
        self.seconds[label] = seconds
        print(f"  {label:40}{tokens / seconds:9.0f} tokens/s {seconds * 1e3:9.2f} ms", flush=True)
        if again and self.args.profile:
            show_kernels(again)

    def run_offline(self):
        from octavo import LLM

        if self.args.profile:  # The profiler sees only this process.
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        settings = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": self.scaled(MAX_MODEL_LEN)}
        start = time.perf_counter()
        self.llm = LLM(self.folder, backend=self.backend, **settings, **self.settings)
        print(f"{self.name}: ready in {time.perf_counter() - start:.0f} s", flush=True)
        for users, context in self.workloads:
            found = self.decode(users, context) if users else self.prefill(context)
            self.note(label_of(users, context), users or context, *found)
        if self.name == "dense":
            for name, sampling in SAMPLING.items():
                self.note(f"{label_of(*CROWD)}, {name}", CROWD[0], *self.decode(*CROWD, **sampling))
            users, count = self.scaled(CROWD[0]), self.scaled(STREAMED_TOKENS)
            batches = [self.prompts(users, CROWD[1]) for _ in range(2)]
            seconds = min(timed(lambda one=one: self.generate(one, count, temperature=0.8)) for one in batches)
            self.note("the crowd, offline", users * count, seconds)

    def run_http(self):
        """What clients see, streaming."""
        from tokenizers import Tokenizer, models

        words = {f"w{index}": index for index in range(self.config["vocab_size"])}
        Tokenizer(models.WordLevel(words, "w0")).save(f"{self.folder}/tokenizer.json")
        flags = f"--backend {self.backend} --load-format dummy --max-model-len {self.scaled(MAX_MODEL_LEN)}"
        command = shlex.join([sys.executable, "-m", "octavo", "serve", self.folder])
        count, start = self.scaled(STREAMED_TOKENS), time.perf_counter()

        async def crowd(batch):
            await asyncio.gather(*(stream(port, prompt, count) for prompt in batch))

        with running(f"{command} {flags} --host 127.0.0.1 --port {{port}}") as (port, _):
            self.seconds["start"] = time.perf_counter() - start
            print(f"http: ready in {self.seconds['start']:.0f} s", flush=True)
            for users in (1, 32, CROWD[0]):
                batches = [self.prompts(self.scaled(users), CROWD[1]) for _ in range(2)]
                seconds = min(timed(lambda one=one: asyncio.run(crowd(one))) for one in batches)
                self.note(f"{users} streams", self.scaled(users) * count, seconds)


async def stream(port, prompt, count):
    body = json.dumps({"prompt": prompt, "max_tokens": count, "ignore_eos": True, "stream": True, "temperature": 0.8})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n"
    writer.write(f"{head}Content-Type: application/json\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    assert b'"length"' in reply and b"[DONE]" in reply, reply[-300:]


def figures(results):
    """Each figure that the results allow: its name, value and format, and its aim as (">=" or "<", bound), if any."""
    ceilings, dense, http = (results.get(name, {}) for name in ("ceilings", "dense", "http"))
    for name, (config, weight_bytes, _, workloads) in CASES.items():
        for workload, aim in workloads.items() if name in results else ():
            moved, operations = work_of(config, weight_bytes, *workload)
            floor, label = max(moved / ceilings["bandwidth"], operations / ceilings["flops"]), label_of(*workload)
            yield f"{name} {label}: share", floor / results[name][label], ".0%", aim and (">=", aim)
    crowd = label_of(*CROWD)
    for name in SAMPLING if dense else ():
        yield f"{name}: cost", dense[f"{crowd}, {name}"] / dense[crowd] - 1, ".0%", ("<", 0.1)
    for label, seconds in results.get("invariant", {}).items() if dense else ():
        yield f"--batch-invariant, {label}: cost", seconds / dense[label] - 1, ".0%", ("<", 0.15)
    if dense and http:
        kept = dense["the crowd, offline"] / http[f"{CROWD[0]} streams"]
        yield f"{CROWD[0]} streams over HTTP: of the offline rate", kept, ".0%", (">=", 0.9)
        yield "warm start, with random weights: seconds", http["start"], ".1f", ("<", 15)


def show_table(results):
    print(f"\n{'':52}{'measured':>9}{'aim':>8}")
    for name, value, style, aim in figures(results):
        line = f"{name:52}{value:9{style}}"
        if aim:
            sign, bound = aim
            line += f"{sign + format(bound, style):>8}" + ("" if (value < bound) == (sign == "<") else "  missed")
        print(line)


def run_one(name, args):
    with tempfile.TemporaryDirectory() as folder:
        if name == "ceilings":
            return measure_ceilings(args.smoke)
        case = Case(name, folder, args)
        case.run_http() if name == "http" else case.run_offline()
        return case.seconds


def run_all(args):
    """Returns the cases that gave no figures, each with the reason."""
    results, missing, deadline = {}, {}, time.monotonic() + 60 * args.minutes
    out_of_time = f"{args.minutes:g} minutes were up; name it on the command line"
    options = ["--smoke"] * args.smoke + ["--profile"] * args.profile
    for name in ("ceilings", *(args.cases or CASES)):
        if time.monotonic() > deadline:
            missing[name] = out_of_time
            continue
        if name == "http" and not find_spec("fastapi"):
            missing[name] = "this Python lacks the server's packages"
            continue
        with tempfile.NamedTemporaryFile("r") as file:
            command = [sys.executable, "-u", __file__, name, "--write", file.name, *options]
            with subprocess.Popen(command) as process:
                try:
                    if status := process.wait(max(deadline - time.monotonic(), 0)):
                        missing[name] = f"it failed with status {status}"
                    else:
                        results[name] = json.load(file)
                except subprocess.TimeoutExpired:
                    process.send_signal(signal.SIGINT)  # So that it ends its server too.
                    missing[name] = out_of_time
        if "ceilings" in missing:
            return missing
    show_table(results)
    if args.smoke:
        print("These figures mean nothing: tiny models ran on the CPU in place of the real ones.")
    return missing


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--minutes", type=float, default=10, help="the cases that do not fit are left out")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write:
        args.write.write_text(json.dumps(run_one(args.cases[0], args)))
        return
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    missing = run_all(args)
    for name, reason in missing.items():
        print(f"No figures for {name}: {reason}.")
    sys.exit(bool(missing))


if __name__ == "__main__":
    main()
