"""What GGUF calls the weights that our models ask for."""

import re
from typing import NamedTuple

_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_exps ffn_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}
_LAYER_MODULE = re.compile(r"model\.layers\.([0-9]+)\.(.*?)(?:\.([0-9]+)(\.\w+))?")
_GATED_HALF = re.compile(r"(blk\.[0-9]+\.ffn_)(?:gate|up)((?:_exps|_shexp)?\.weight)")


class Place(NamedTuple):
    tensors: tuple[str, ...]
    """Those whose rows, one after the other, are the weight's."""
    expert: int | None = None
    """Where the tensor stacks what the model asks for an expert at a time."""


def place_of(name: str) -> Place:
    """A name that GGUF has no word for stands for itself, and so is found missing."""
    module, _, suffix = name.rpartition(".")
    if module in _OUTER:
        return Place((f"{_OUTER[module]}.{suffix}",))
    if (match := _LAYER_MODULE.fullmatch(module)) and (stems := _IN_LAYER.get(match[2] + (match[4] or ""))):
        tensors = tuple(f"blk.{match[1]}.{stem}.{suffix}" for stem in stems.split())
        return Place(tensors, None if match[3] is None else int(match[3]))
    return Place((name,))


def gated_pair(tensor: str) -> tuple[str, ...]:
    """Both halves of the gated matrix that the tensor is a half of, or else the tensor alone."""
    match = _GATED_HALF.fullmatch(tensor)
    return (f"{match[1]}gate{match[2]}", f"{match[1]}up{match[2]}") if match else (tensor,)
