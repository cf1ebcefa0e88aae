"""The error for bad input."""


class InputError(ValueError):
    """Bad input. The message names the cause and the way out, and a script prints it in place of a traceback."""


class SyncedError(InputError):
    """Bad input that every process of a launch has been told of. Only the main process prints it."""

    def __init__(self, message: str, is_main_process: bool = True) -> None:
        super().__init__(message)
        self.is_main_process = is_main_process
