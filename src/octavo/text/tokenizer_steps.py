"""The single steps of a tokenizer's normalizer or pre-tokenizer."""

import json
from typing import Any

from tokenizers import normalizers, pre_tokenizers


def list_steps(step: Any) -> list[Any]:
    """A file may nest sequences, which the library runs but cannot list. So a flat copy is listed."""
    if not isinstance(step, normalizers.Sequence | pre_tokenizers.Sequence):
        return [] if step is None else [step]
    key = "normalizers" if isinstance(step, normalizers.Sequence) else "pretokenizers"

    def leaves(state: dict[str, Any]) -> list[dict[str, Any]]:
        return [leaf for part in state[key] for leaf in leaves(part)] if key in state else [state]

    flat: Any = type(step)([])
    flat.__setstate__(json.dumps({"type": "Sequence", key: leaves(json.loads(step.__getstate__()))}).encode())
    return list(flat)
