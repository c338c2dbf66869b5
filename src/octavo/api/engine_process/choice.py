"""Whether the engine gets a process of its own. A start without one imports nothing else of this package."""

from octavo.backends.gpu.runtime.cards import has_card, is_interpreted
from octavo.backends.select import chosen_backend
from octavo.core import environment
from octavo.core.engine_args import EngineArgs

SWITCH = "VLLM_ENABLE_V1_MULTIPROCESSING"


def wants_own_process(args: EngineArgs) -> bool:
    """On a CPU the kernels release the GIL for most of a step, and a second process would only cost memory."""
    if args.distributed_executor_backend == "external_launcher":  # Its rank shares the launcher's process group.
        return False
    return environment.is_on(SWITCH, default=chosen_backend(args) == "gpu" and has_card() and not is_interpreted())
