"""Where the commands' logs go. As a library, Octavo leaves logging to the program that imports it."""

import logging
import os

from octavo.core.errors import StartupError


def configure_logging() -> None:
    """Send Octavo's and uvicorn's records to standard error, from the level in VLLM_LOGGING_LEVEL up."""
    level = os.environ.get("VLLM_LOGGING_LEVEL") or "INFO"
    if level.upper() not in logging.getLevelNamesMapping():
        raise StartupError(f"VLLM_LOGGING_LEVEL is {level!r}; set it to DEBUG, INFO, WARNING, ERROR or CRITICAL.")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%m-%d %H:%M:%S"))
    for name in ("octavo", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level.upper())
