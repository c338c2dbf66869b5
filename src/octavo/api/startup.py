"""What comes before the engines start: the checks on the small files, and the choice of processors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from octavo.api.constraints import named_reasoning_format
from octavo.api.draft_vocabulary import check_draft_vocabulary
from octavo.api.generation_defaults import GenerationDefaults, load_generation_defaults
from octavo.checkpoint.locate import config_metadata, open_model, tokenizer_metadata
from octavo.compat.tokenizer import ScriptTokenizer
from octavo.core import host
from octavo.core.engine_args import EngineArgs
from octavo.core.environment import check_environment
from octavo.core.processors import chosen_processors
from octavo.engine.settings import check_settings
from octavo.loading.config_file import read_settings
from octavo.loading.pooling_config import find_backbone
from octavo.media.settings import MediaSettings
from octavo.models.registry import load_plugins


def read_small_files(args: EngineArgs) -> tuple[GenerationDefaults, ScriptTokenizer | None, Mapping[str, Any]]:
    """The sampling defaults, the tokenizer and the config, with every check that precedes the engine's start.

    `octavo plan` calls it too, so put new checks here.
    """
    check_settings(args)
    named_reasoning_format(args)
    MediaSettings.read(args)
    check_environment(refuses_unknown=args.fail_on_environ_validation)
    load_plugins()
    # The small files come first, so that a fault in one shows before gigabytes of weights are fetched.
    source = open_model(args)
    metadata = config_metadata(args, source)
    # A folder that holds no model must not be blamed for its tokenizer.
    settings = read_settings(metadata, args.hf_overrides)
    family = find_backbone(settings)[0]
    defaults = load_generation_defaults(args, metadata)
    mode = family.model_type if args.tokenizer_mode == "auto" else args.tokenizer_mode
    name = str(args.tokenizer or args.model)
    tokenizer = None if args.skip_tokenizer_init else ScriptTokenizer(tokenizer_metadata(args, source), mode, name)
    check_draft_vocabulary(args, tokenizer)
    return defaults, tokenizer, settings.values


@contextmanager
def on_chosen_processors(*, has_ranks: bool = False) -> Iterator[None]:
    """VLLM_CPU_OMP_THREADS_BIND. Threads inherit their maker's processors, so binding the start binds the engine.

    Ranks in other processes inherit all of the parts, and each takes its own.
    """
    if not (parts := chosen_processors()):
        yield
        return
    usual = host.allowed_processors()
    host.bind_to(set().union(*parts) if has_ranks else parts[0])
    try:
        yield
    finally:
        host.bind_to(usual)
