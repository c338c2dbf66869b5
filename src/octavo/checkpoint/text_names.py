"""The names of a text model's and a tower's tensors inside a multimodal checkpoint.

Publishers and versions of transformers nest the text model under several prefixes. Families, quantisation and adapters
all go by the names that it would have alone: `model.layers.0...` and `lm_head`. NVIDIA's `backbone` is such a prefix.
"""

import re

_NESTED = re.compile(
    r"(?:(?:model\.)?language_model\.(?:model\.)?|model\.text_model\.|backbone\.)(?P<head>(?=lm_head\b))?"
)
TRANSPOSED_IN_TOWERS = ("mm_input_projection.weight",)
"""The endings of the weights that are stored [inputs, outputs]."""
BOUNDS = (".input_min", ".input_max", ".output_min", ".output_max")
"""The endings of the tensors that clip a product. They may be infinite."""
_TOWERS = re.compile(
    r"(?:model\.)?(?:vision_tower|visual|vision_embedder|audio_tower|embed_vision|embed_audio"
    r"|vision_model|connector|multi_modal_projector|mm_projector)\."
)


def text_name(name: str) -> str:
    """Any other name stays as it is."""
    if not (nested := _NESTED.match(name)):
        return name
    # transformers saves a new Kimi K2.5's layers under its tower's word for them.
    rest = re.sub(r"^blocks\.", "layers.", name[nested.end() :])
    return rest if nested["head"] is not None else f"model.{rest}"


def nested_names(name: str) -> tuple[str, ...]:
    """A text model's name, and those that it has in a wrapper."""
    prefixes = "model.language_model.", "model.text_model.", "backbone."
    return name, f"language_model.{name}", *(name.replace("model.", prefix, 1) for prefix in prefixes)


def tower_name(name: str) -> str:
    """The one spelling that towers ask for. Gemma 3's projection, a bare parameter, becomes a module's weight."""
    name = name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.", 1)
    return name.replace("mm_input_projection_weight", "mm_input_projection.weight")


def is_of_a_tower(name: str) -> bool:
    """Whether it belongs to an encoder of pictures or sound, which text never passes through."""
    return _TOWERS.match(name) is not None
