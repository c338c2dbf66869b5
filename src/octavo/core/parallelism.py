"""How a model is spread over devices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parallelism:
    tensor: int = 1
    """The ranks that share each layer."""
    pipeline: int = 1
    """The stages, each with a run of the layers."""
    experts: bool = False
    """Whether a stage's ranks hold whole routed experts, rather than a slice of each."""

    @property
    def num_devices(self) -> int:
        return self.tensor * self.pipeline

    def stage_layers(self, num_layers: int) -> list[range]:
        """Layers left over go to the stages just before the last, which has the head and the sampler to run."""
        share, left_over = divmod(num_layers, self.pipeline)
        first_larger = self.pipeline - 1 - left_over
        starts = [stage * share + min(max(stage - first_larger, 0), left_over) for stage in range(self.pipeline + 1)]
        return list(map(range, starts, starts[1:]))
