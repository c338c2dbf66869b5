"""The errors that Octavo raises on purpose. Their messages are written for users."""


class OctavoError(Exception):
    """The base of every error below."""


class StartupError(OctavoError):
    """The engine cannot start. The message is one sentence that gives the cause and the remedy."""


class SettingError(StartupError, ValueError):
    """The engine cannot start with these settings. It is a ValueError too, which is what vLLM's callers catch."""


class ValidationError(OctavoError, ValueError):
    """A request or an argument is wrong. `param` names the field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class UnsupportedError(OctavoError, NotImplementedError):
    """A part of vLLM's Python API that Octavo lacks was called."""


class EngineDeadError(OctavoError):
    """The engine has failed or was shut down, and takes no more requests."""
