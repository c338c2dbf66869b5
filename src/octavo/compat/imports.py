"""vLLM's import paths: one table, and the import hook that serves it under `octavo.` and, on request, under `vllm.`.

Each module is generated as a few `from ... import` lines, so a class has one home however it was imported, and
pickles by that home. `import octavo` runs this file, which therefore imports nothing slow.
"""

import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import TYPE_CHECKING

from octavo.core.version import __version__

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder
    from os import PathLike

VLLM_VERSION = f"0.35.0+octavo.{__version__}"
"""What `vllm` reports as its version, since libraries choose by it which of vLLM's APIs to call."""

_CLEAN_UP = "cleanup_dist_env_and_memory, destroy_distributed_environment, destroy_model_parallel"
_POOLING = ", ".join(
    f"{kind}Output, {kind}RequestOutput" for kind in ("Classification", "Embedding", "Pooling", "Scoring")
)
MODULES: Mapping[str, Mapping[str, str]] = {
    "beam_search": {"api.beam_outputs": "BeamSearchOutput, BeamSearchSequence"},
    "config": {"core.new_weights": "WeightTransferConfig", "core.pooling_params": "PoolerConfig"},
    "config.pooler": {"core.pooling_params": "PoolerConfig"},
    "distributed": {"compat.functions": _CLEAN_UP},
    "distributed.parallel_state": {"compat.functions": _CLEAN_UP},
    "distributed.weight_transfer.base": {
        "compat.training": "ParamMeta, WeightSource, WeightTransferInitRequest, WeightTransferUpdateRequest"
    },
    "distributed.weight_transfer.clients": {"api.weight_sync": "HTTPVLLMWeightSyncClient"},
    "distributed.weight_transfer.nccl_common": {"api.weight_transfer": "trainer_init"},
    "distributed.weight_transfer.nccl_engine": {
        "api.weight_sync": "NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine"
    },
    "distributed.weight_transfer.packed_tensor": {"api.weight_transfer": "packed_nccl_broadcast_producer"},
    "engine.arg_utils": {"compat.arg_utils": "AsyncEngineArgs, EngineArgs"},
    "engine.async_llm_engine": {"api.async_llm": "AsyncLLMEngine", "compat.arg_utils": "AsyncEngineArgs"},
    "engine.llm_engine": {"api.llm_engine": "LLMEngine"},
    "entrypoints.llm": {"api.llm": "LLM"},
    "exceptions": {"core.errors": "ValidationError as VLLMValidationError"},
    "inputs": {"api.inputs": "PromptType, TextPrompt, TokensPrompt"},
    "inputs.data": {"api.inputs": "PromptType, TextPrompt, TokensPrompt"},
    "logger": {"compat.functions": "init_logger"},
    "logprobs": {"api.outputs": "Logprob"},
    "lora.request": {"core.lora_request": "LoRARequest"},
    "outputs": {"api.outputs": "CompletionOutput, RequestMetrics, RequestOutput", "api.pooling_outputs": _POOLING},
    "pooling_params": {"core.pooling_params": "PoolingParams"},
    "renderers.hf": {"compat.tokenizer": "resolve_chat_template"},
    "sampling_params": {
        "core.beam_params": "BeamSearchParams",
        "core.sampling_params": "RequestOutputKind, SamplingParams",
        "core.structured_outputs": "GuidedDecodingParams, StructuredOutputsParams",
    },
    "sequence": {"api.outputs": "Logprob"},
    "tokenizers": {"compat.tokenizer": "get_tokenizer, ScriptTokenizer as TokenizerLike"},
    "transformers_utils.tokenizer": {"compat.tokenizer": "get_tokenizer, ScriptTokenizer as AnyTokenizer"},
    "utils": {"compat.arg_utils": "FlexibleArgumentParser", "compat.functions": "random_uuid"},
    "utils.argparse_utils": {"compat.arg_utils": "FlexibleArgumentParser"},
    "utils.network_utils": {"compat.training": "get_ip, get_open_port"},
    "v1.engine.async_llm": {"api.async_llm": "AsyncLLM"},
    "v1.engine.exceptions": {"core.errors": "EngineDeadError"},
    "v1.engine.llm_engine": {"api.llm_engine": "LLMEngine"},
    "v1.metrics.reader": {"api.metrics": "Counter, Gauge, Histogram, Metric, Vector"},
}
"""Each of vLLM's modules, with the modules of Octavo that it takes names from."""

PROGRAMS: Mapping[str, str] = {
    "entrypoints.cli.main": "main()",
    "entrypoints.openai.api_server": "api_server()",
    "entrypoints.openai.run_batch": "main(['run-batch', *sys.argv[1:]])",
}
"""The modules for `python -m`, each with its call into `cli/main.py`."""

_PACKAGES = {path[:index] for path in (*MODULES, *PROGRAMS) for index, letter in enumerate(path) if letter == "."}
PATHS = {*MODULES, *PROGRAMS, *_PACKAGES}


class TableFinder:
    """Finds and loads the table's modules under the package `root`."""

    def __init__(self, root: str) -> None:
        self.root = root

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root, _, rest = name.partition(".")
        is_known = rest in PATHS or name == "vllm"
        if root != self.root or not is_known or name == "octavo.engine":  # That one is a real package.
            return None
        # The base class for loaders takes 20 ms to import.
        return ModuleSpec(name, self, origin=__file__, is_package=not rest or rest in _PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python."""

    def exec_module(self, module: ModuleType) -> None:
        exec(self.get_code(module.__name__), vars(module))

    def get_code(self, name: str) -> CodeType:
        """`python -m` calls it too."""
        return compile(self.get_source(name), f"<{name}>", "exec")

    def get_source(self, name: str) -> str:
        if name == "vllm":
            return f"from octavo import __all__, __dir__, __getattr__\n__version__ = {VLLM_VERSION!r}\n"
        path = name.partition(".")[2]
        if path in PROGRAMS:
            return (
                "import sys\nfrom octavo.cli.main import api_server, main\n"
                f"if __name__ == '__main__':\n    sys.exit({PROGRAMS[path]})\n"
            )
        return "".join(f"from octavo.{home} import {names}\n" for home, names in MODULES.get(path, {}).items())

    def find_distributions(self, context: "DistributionFinder.Context") -> Iterator["Distribution"]:
        """Answers `importlib.metadata.version("vllm")`. A listing of what is installed does not show it."""
        if self.root == "vllm" == (context.name or "").lower():
            yield _vllm_distribution()


def _vllm_distribution() -> "Distribution":
    from importlib.metadata import Distribution
    from pathlib import Path

    class Alias(Distribution):
        def read_text(self, filename: str) -> str | None:
            return f"Metadata-Version: 2.1\nName: vllm\nVersion: {VLLM_VERSION}\n" if filename == "METADATA" else None

        def locate_file(self, path: "str | PathLike[str]") -> Path:
            return Path(__file__).parent / path

    return Alias()


def install(root: str) -> None:
    """It goes first among the finders, so that `vllm` is Octavo even where vLLM is installed."""
    if not any(isinstance(finder, TableFinder) and finder.root == root for finder in sys.meta_path):
        sys.meta_path.insert(0, TableFinder(root))
