"""PEFT names a module as transformers does in memory, which for some families is not as the checkpoint does."""

import re
from collections.abc import Iterable

EMBEDDINGS = ("model.embed_tokens", "embed")
HEADS = ("lm_head", "head")

_GRANITE = ((r"\.router\.layer$", ".router"),)
_DEEPSEEK_V4 = (
    (r"^head$", "lm_head"),
    (r"^layers\.", "model.layers."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"(?<=\.self_attn\.)indexer\.compressor\.", "compressor.indexer."),
    (r"(?<=\.self_attn\.)indexer\.weights_proj$", "compressor.indexer.scorer.weights_proj"),
    (r"(?<=\.self_attn\.)indexer\.wq_b$", "compressor.indexer.q_b_proj"),
    (r"\.wq_([ab])$", r".q_\1_proj"),
    (r"\.wo_([ab])$", r".o_\1_proj"),
    (r"\.wkv$", ".kv_proj"),
    (r"\.(wgate|w1)$", ".gate_proj"),
    (r"\.w3$", ".up_proj"),
    (r"\.w2$", ".down_proj"),
)


def module_spellings(modules: Iterable[str]) -> dict[str, str]:
    """Maps each name that an adapter may use to the module's name in the checkpoint."""
    spellings = {}
    for module in modules:
        if module in EMBEDDINGS:  # A tied head: its adapter leaves the embedding alone.
            spellings["lm_head"] = module
            continue
        name = module
        # Of the checkpoints, only DeepSeek-V4's put no `model.` before their layers.
        for pattern, replacement in _GRANITE if module.startswith("model.") else _DEEPSEEK_V4:
            name = re.sub(pattern, replacement, name)
        spellings[module] = spellings[name] = module
    return spellings
