"""What a module does, going by its name in the checkpoint. That decides how it is split.

A module with no role is whole on every rank of its stage. Such are those that all heads read: norms, low-rank
projections, routers, indexers, compressors and hyper-connections.
"""

import re
from enum import Enum, auto


class Role(Enum):
    EMBEDDING = auto()
    HEAD = auto()
    QUERIES = auto()
    KEYS_OR_VALUES = auto()
    HEAD_STACK = auto()
    """A matrix for each head, or for each group of heads."""
    ATTENTION_OUTPUT = auto()
    MLP_INPUT = auto()
    MLP_OUTPUT = auto()


_NAMES = {
    Role.EMBEDDING: "embed_tokens embed",
    Role.HEAD: "lm_head head",
    Role.QUERIES: "q_proj q_b_proj wq_b attn_sink",
    Role.KEYS_OR_VALUES: "k_proj v_proj",
    Role.HEAD_STACK: "kv_b_proj wo_a",
    Role.ATTENTION_OUTPUT: "o_proj wo_b",
    Role.MLP_INPUT: "gate_proj up_proj w1 w3 input_linear",
    Role.MLP_OUTPUT: "down_proj w2 output_linear",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_LAYER = re.compile(r"\blayers\.(\d+)\.")


def role_of(name: str) -> Role | None:
    """Of a module, or of its weight."""
    return None if ".indexer." in name else _ROLES.get(name.removesuffix(".weight").rpartition(".")[2])


def layer_of(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None
