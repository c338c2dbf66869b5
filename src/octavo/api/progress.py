"""The progress bar of `LLM` and of `octavo run-batch`."""

import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from octavo.api.outputs import RequestOutput


def progress_bar(label: str) -> Progress:
    return Progress(
        TextColumn(label),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        refresh_per_second=2,  # Drawing takes the GIL from the engine.
        redirect_stdout=False,
    )


def show_progress(outputs: Iterator[RequestOutput], total: int) -> Iterator[RequestOutput]:
    """Pass finished outputs through, counting them on standard error."""
    progress = progress_bar("Prompts")
    start = time.perf_counter()
    num_read = num_written = 0
    with progress:
        task = progress.add_task("", total=total)
        for output in outputs:
            num_read += len(output.prompt_token_ids)
            num_written += output.metrics.num_generation_tokens
            seconds = time.perf_counter() - start
            speed = f"{num_read / seconds:.0f} in, {num_written / seconds:.0f} out tokens/s"
            progress.update(task, advance=1, description=speed)
            yield output
