"""Whether a model comes with a vision tower that can be run, and how that tower's tensors are read."""

import math
from collections.abc import Mapping
from dataclasses import replace

from octavo.checkpoint.formats import Shape
from octavo.checkpoint.gguf.source import GgufSource
from octavo.checkpoint.safetensors_file import StoredTensor, read_header
from octavo.checkpoint.source import ModelSource
from octavo.checkpoint.text_names import is_of_a_tower
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError, StartupError
from octavo.core.model_config import ModelConfig
from octavo.core.parallelism import Parallelism
from octavo.models.base import FamilyConfig
from octavo.models.settings import Settings
from octavo.models.towers.base import TowerSpec
from octavo.models.wrappers import wrapper_of

NO_TOWER_WEIGHTS = "its checkpoint has no weights for the vision tower"
_UNREAD = ("inv_freq", "position_ids")


def find_tower(
    args: EngineArgs, settings: Settings, family: str, text: FamilyConfig, source: ModelSource | GgufSource
) -> TowerSpec | str:
    """The tower, or why there is none."""
    if isinstance(source, GgufSource):
        return "a GGUF file holds no vision tower; serve the model's safetensors instead"
    if (wrapper := wrapper_of(settings)) is None or not settings.has("vision_config"):
        return "it is a text model"
    if args.language_model_only:
        return "it was started with --language-model-only"
    if wrapper.read_tower is None or family not in wrapper.families:
        return f"Octavo runs only the text model of this {wrapper.model_type} checkpoint"
    if args.load_format != "dummy" and lacks_tower_weights(source):
        return NO_TOWER_WEIGHTS
    assert isinstance(text, ModelConfig)
    try:
        tower = wrapper.read_tower(settings, text)
    except StartupError as error:
        raise StartupError(f"{error} To serve text alone, pass --language-model-only.") from error
    if tower.info.image_token_id >= text.vocab_size:
        return f"its image token, {tower.info.image_token_id}, is not in its vocabulary"
    return tower


def lacks_tower_weights(source: ModelSource) -> bool:
    """As far as that shows without a download. Fine-tunes often drop the tower, and keep its config."""
    holders = source.named_weight_files(lambda name: not is_of_a_tower(name))
    return bool(source.named_weight_files()) and all(
        path.is_file() and not any(map(is_of_a_tower, read_header(path))) for path in holders
    )


def is_read_by(tower: TowerSpec, name: str) -> bool:
    """SigLIP's checkpoints may also have its pooling head."""
    return name.startswith(tower.prefixes) and not name.endswith(_UNREAD) and ".head." not in name


def check_stages(tower: TowerSpec, parallel: Parallelism) -> None:
    if len(parallel.stage_layers(tower.text.num_layers)[0]) < tower.num_deepstack:
        raise SettingError(
            f"The tower feeds the first {tower.num_deepstack} layers, which must all be on the first stage; "
            "lower --pipeline-parallel-size, or pass --language-model-only."
        )


def flatten_towers(stored: dict[str, StoredTensor], shapes: Mapping[str, Shape]) -> None:
    """Show a convolution over patches as the matrix that it is, and a scalar as one value."""
    for name in filter(is_of_a_tower, stored):
        tensor = stored[name]
        flat = (tensor.shape[0], math.prod(tensor.shape[1:])) if tensor.shape else (1,)
        has_channels_first = len(tensor.shape) > 3 and tensor.shape[1] == 3
        if (has_channels_first or not tensor.shape) and shapes.get(name) == flat:
            stored[name] = replace(tensor, shape=flat)
