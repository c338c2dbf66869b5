"""Which tensor and pipeline sizes a model allows."""

from collections import Counter

from octavo.core.errors import SettingError
from octavo.core.model_config import ModelConfig
from octavo.core.parallelism import Parallelism
from octavo.models.base import FamilyConfig
from octavo.models.inventory import Inventory
from octavo.runner.split.roles import Role, role_of


def check_sizes(parallel: Parallelism, config: FamilyConfig, whole: Inventory) -> None:
    """Refuse a split that the model does not allow, naming the sizes that it does."""
    if not isinstance(config, ModelConfig):
        raise unsplittable()
    if parallel.pipeline > config.num_layers:
        raise SettingError(
            f"--pipeline-parallel-size {parallel.pipeline} exceeds the model's {config.num_layers} layers: "
            f"use at most {config.num_layers}."
        )
    if parallel.experts and not whole.expert_counts:
        raise SettingError("--enable-expert-parallel needs a model with routed experts; remove it.")
    shape, ranks = _Shape(config, whole), parallel.tensor
    if obstacle := shape.obstacle(ranks, parallel.experts):
        *others, largest = (n for n in range(1, config.num_heads + 1) if not shape.obstacle(n, parallel.experts))
        remedy = f"use {', '.join(map(str, others))} or {largest}" if others else "use 1"
        if whole.expert_counts and not shape.obstacle(ranks, not parallel.experts):
            remedy += f", or {'remove' if parallel.experts else 'add'} --enable-expert-parallel"
        elif ranks <= config.num_layers and parallel.pipeline == 1:
            remedy += f", or split by layer with --pipeline-parallel-size {ranks}"
        raise SettingError(f"--tensor-parallel-size {ranks} does not divide {obstacle}: {remedy}.")


def unsplittable() -> SettingError:
    return SettingError(
        "This family's model is not built as a run of layers, so it cannot be split; use --data-parallel-size instead."
    )


class _Shape:
    def __init__(self, config: ModelConfig, whole: Inventory) -> None:
        products = [(role_of(product.label), product) for product in whole.products]
        roles = Counter(role for role, _ in products)
        self._config = config
        self._is_known = (
            roles[Role.QUERIES] == roles[Role.ATTENTION_OUTPUT] >= config.num_layers
            and roles[Role.MLP_INPUT] == roles[Role.MLP_OUTPUT]
        )
        self._groups = {product.count for role, product in products if role is Role.HEAD_STACK}
        self._widths = {product.inputs for role, product in products if role is Role.MLP_OUTPUT}
        self._expert_counts = whole.expert_counts

    def obstacle(self, ranks: int, whole_experts: bool) -> str | None:
        config = self._config
        if ranks > 1 and not self._is_known:
            return "a model whose attention and MLP modules have names of their own"
        if config.num_heads % ranks:
            return f"the model's {config.num_heads} attention heads"
        # Several ranks can share one of these.
        for count, what in [(config.num_kv_heads, "KV heads"), *((count, "groups of heads") for count in self._groups)]:
            if count % ranks and ranks % count:
                return f"the model's {count} {what}"
        if (ranks - 1) * -(-config.vocab_size // ranks) >= config.vocab_size:
            return f"a vocabulary of only {config.vocab_size} tokens"
        if whole_experts:
            return next((f"the model's {count} experts" for count in self._expert_counts if count < ranks), None)
        return next((f"an MLP of width {width}" for width in sorted(self._widths) if width % ranks), None)
