"""Decode and prefill on a GPU, as shares of what the card itself is measured to do, beside transformers.

    make bench-gpu
    python benchmarks/gpu.py --models llama-8b --engine-args '{"batch_invariant": true}'

The weights are random, so nothing is downloaded. `--models tiny` only tries the script, and also runs under
TRITON_INTERPRET=1.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from pathlib import Path

import torch

from octavo import LLM, SamplingParams

COMMON = {"max_position_embeddings": 8192, "torch_dtype": "bfloat16", "tie_word_embeddings": False}
LLAMA = COMMON | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


def shape(vocab, hidden, width, layers, heads, kv_heads):
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip((*names, "num_key_value_heads"), (vocab, hidden, width, layers, heads, kv_heads), strict=True))


MODELS = {
    "llama-8b": LLAMA | shape(128256, 4096, 14336, 32, 32, 8),
    "qwen1.5-moe": COMMON
    | shape(151936, 2048, 5632, 24, 16, 16)
    | {"architectures": ["Qwen2MoeForCausalLM"], "model_type": "qwen2_moe", "num_experts": 60}
    | {"num_experts_per_tok": 4, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    "tiny": LLAMA | shape(64, 32, 32, 1, 1, 1),
}
ON_CARD = torch.cuda.is_available()
DEVICE = "cuda" if ON_CARD else "cpu"
CONTEXT, STEPS, CROWD, PROMPTS, PROMPT_TOKENS, REPEATS = (128, 128, 32, 4, 2048, 3) if ON_CARD else (2, 2, 2, 1, 4, 1)


def seconds(work):
    """The best of a few runs, after one that warms up."""
    times = []
    for _ in range(REPEATS + ON_CARD):
        start = time.perf_counter()
        work()
        if ON_CARD:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def ceilings():
    """Bytes a second, reading or copying, whichever is faster; and FLOPS in a large bfloat16 product."""
    block, side = torch.ones(1 << (29 if ON_CARD else 16), device=DEVICE), 8192 if ON_CARD else 32
    copy, square = torch.empty_like(block), torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16)
    reading = block.nbytes * 20 / seconds(lambda: [block.sum() for _ in range(20)])
    copying = block.nbytes * 40 / seconds(lambda: [copy.copy_(block) for _ in range(20)])
    return max(reading, copying), 40 * side**3 / seconds(lambda: [square @ square for _ in range(20)])


def rates(generate, vocab):
    """Tokens a second: decoding alone, decoding in a crowd, and prefill. `generate` takes prompts and a count."""

    def run(num_prompts, length, count):
        return seconds(lambda: generate([random.choices(range(vocab), k=length) for _ in range(num_prompts)], count))

    decode = [users * STEPS / (run(users, CONTEXT, STEPS + 1) - run(users, CONTEXT, 1)) for users in (1, CROWD)]
    return *decode, PROMPTS * PROMPT_TOKENS / run(PROMPTS, PROMPT_TOKENS, 1)


def with_octavo(folder, config, settings):
    limits = {"max_model_len": PROMPT_TOKENS + CONTEXT + STEPS, "max_num_seqs": CROWD, "enable_prefix_caching": False}
    limits["max_num_batched_tokens"] = PROMPTS * PROMPT_TOKENS
    llm = LLM(folder, backend="gpu", load_format="dummy", skip_tokenizer_init=True, **limits | settings)

    def generate(prompts, count):
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=count, ignore_eos=True), use_tqdm=False)

    return llm.llm_engine.info, rates(generate, config["vocab_size"])


def with_transformers(folder, config):
    import transformers

    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    model = model.to(torch.bfloat16).eval()

    def generate(prompts, count):
        ids, lengths = torch.tensor(prompts, device=DEVICE), {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)

    return rates(generate, config["vocab_size"])


def costs(info, config):
    """The bytes that a lone token reads, and the operations that a prompt's token takes. Both err low."""
    model, hidden, layers = info.model, config["hidden_size"], config["num_hidden_layers"]
    table = config["vocab_size"] * hidden
    cache_bytes = CONTEXT * sum(state.entry_bytes for state in model.states)
    weight_bytes = (model.num_active_parameters - table) * info.loaded_weight_bytes / model.num_parameters
    # Most of the last layer runs only for the rows that sample, so none of it is counted.
    per_layer = 2 * (model.num_active_parameters - 2 * table) / layers + 2 * PROMPT_TOKENS * hidden
    return weight_bytes + cache_bytes, per_layer * (layers - 1)


def release():
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama-8b", "qwen1.5-moe"])
    parser.add_argument("--engine-args", type=json.loads, default={}, help="further keywords for LLM, as JSON")
    parser.add_argument("--no-transformers", action="store_true")
    args = parser.parse_args()
    if not ON_CARD and args.models != ["tiny"]:
        parser.error("this Python's torch sees no GPU")
    bandwidth, flops = ceilings()
    name = torch.cuda.get_device_name() if ON_CARD else "No card"
    print(f"{name}: {bandwidth / 1e9:.0f} GB/s and {flops / 1e12:.1f} TFLOPS, as measured. Rates are tokens a second.")
    print(f"{'':26}{'decode':>9}{'of bandwidth':>14}{f'{CROWD} users':>10}{'prefill':>10}{'of FLOPS':>10}")

    def show(label, found, token_bytes, token_flops):
        alone, crowd, prefill = found
        shares = alone * token_bytes / bandwidth, prefill * token_flops / flops
        print(f"{label:26}{alone:9.1f}{shares[0]:14.0%}{crowd:10.0f}{prefill:10.0f}{shares[1]:10.0%}", flush=True)

    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config := MODELS[model]))
            release()
            info, found = with_octavo(folder, config, args.engine_args)
            show(f"{model}, Octavo", found, *costs(info, config))
            release()
            if not args.no_transformers:
                show(f"{model}, transformers", with_transformers(folder, config), *costs(info, config))


if __name__ == "__main__":
    main()
