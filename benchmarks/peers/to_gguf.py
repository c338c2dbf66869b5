"""Write a Llama or Granite-MoE checkpoint as a bf16 GGUF, so that llama.cpp runs the same weights.

    python to_gguf.py HuggingFaceTB/SmolLM2-360M-Instruct out.gguf

Needs gguf, safetensors, torch and huggingface_hub. `llama-quantize` makes the other types from it.
"""

import json
import sys
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

ARCHS = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "refact"),
}


def write_shape(out: gguf.GGUFWriter, config: dict) -> None:
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_vocab_size(config["vocab_size"])
    out.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    if config["model_type"] == "granitemoe":
        out.add_expert_count(config["num_local_experts"])
        out.add_expert_used_count(config["num_experts_per_tok"])
        out.add_attention_scale(config["attention_multiplier"])
        out.add_embedding_scale(config["embedding_multiplier"])
        out.add_residual_scale(config["residual_multiplier"])
        out.add_logit_scale(config["logits_scaling"])


def write_tokenizer(out: gguf.GGUFWriter, folder: Path, config: dict, splitter: str) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    text_of = {i: text for text, i in (tokenizer["model"]["vocab"] | added).items()}
    tokens = [text_of[i] for i in range(config["vocab_size"])]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(splitter)
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if t in added else gguf.TokenType.NORMAL for t in tokens])
    merges = tokenizer["model"]["merges"]
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def interleave_rotary_halves(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """llama.cpp rotates neighbouring pairs, where transformers rotates the two halves of a head."""
    return weight.view(heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def write_tensors(out: gguf.GGUFWriter, folder: Path, config: dict, arch: gguf.MODEL_ARCH) -> None:
    names = gguf.get_tensor_name_map(arch, config["num_hidden_layers"])

    def add(name: str, weight: torch.Tensor) -> None:
        if weight.ndim == 1 or "ffn_gate_inp" in name:
            out.add_tensor(name, weight.float().numpy())
        else:
            raw = weight.contiguous().view(torch.uint8).numpy()
            out.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)

    for shard in sorted(folder.glob("*.safetensors")):
        for name, weight in load_file(shard).items():
            if "q_proj" in name:
                weight = interleave_rotary_halves(weight, config["num_attention_heads"])
            if "k_proj" in name:
                weight = interleave_rotary_halves(weight, config["num_key_value_heads"])
            if "input_linear" in name:
                gate, up = weight.chunk(2, dim=1)
                add(f"blk.{name.split('.')[2]}.ffn_gate_exps.weight", gate)
                add(f"blk.{name.split('.')[2]}.ffn_up_exps.weight", up)
            else:
                add(names.get_name(name, try_suffixes=(".weight",)), weight)


def main(model: str, target: str) -> None:
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    arch, splitter = ARCHS[config["model_type"]]
    out = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[arch])
    write_shape(out, config)
    write_tokenizer(out, folder, config, splitter)
    write_tensors(out, folder, config, arch)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
