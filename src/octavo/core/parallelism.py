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
    replicas: int = 1
    """The data-parallel replicas, of one rank each, among which the routed experts are dealt."""

    @property
    def num_devices(self) -> int:
        return self.tensor * self.pipeline

    def stage_layers(self, num_layers: int) -> list[range]:
        """Layers left over go to the stages just before the last, which has the head and the sampler to run."""
        share, left_over = divmod(num_layers, self.pipeline)
        first_larger = self.pipeline - 1 - left_over
        starts = [stage * share + min(max(stage - first_larger, 0), left_over) for stage in range(self.pipeline + 1)]
        return list(map(range, starts, starts[1:]))

    def ranks(self, replica: int = 0) -> list["Rank"]:
        """In the order of their `index`. They differ between replicas only if those share the experts."""
        replica %= self.replicas
        return [Rank(self, tensor, stage, replica) for stage in range(self.pipeline) for tensor in range(self.tensor)]


@dataclass(frozen=True)
class Rank:
    """One device's place. The default is the only rank of a model that is not split."""

    parallel: Parallelism = Parallelism()
    tensor: int = 0
    """Its number within its stage."""
    stage: int = 0
    replica: int = 0
    """Its number among `parallel.replicas`."""

    @property
    def index(self) -> int:
        """A stage's ranks are neighbours, since they have the most to tell each other."""
        return self.stage * self.parallel.tensor + self.tensor

    @property
    def in_last_stage(self) -> bool:
        return self.stage == self.parallel.pipeline - 1

    @property
    def reports(self) -> bool:
        """Whether this is the one rank whose results the engine takes."""
        return self.in_last_stage and self.tensor == 0

    def layers(self, num_layers: int) -> range:
        return self.parallel.stage_layers(num_layers)[self.stage]


SOLE_RANK = Rank()
