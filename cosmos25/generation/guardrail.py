"""The safety check that NVIDIA's licence asks for, on every prompt and every video."""

import functools
import importlib.util
import logging
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from cosmos25.errors import InputError
from cosmos25.model.files import is_miniature

NVIDIA_CHECKER = "cosmos_guardrail:CosmosSafetyChecker"
CHECKS = ("check_text_safety", "check_video_safety")


class BlockedError(RuntimeError):
    """The safety checker does not let a video be shown."""


class SafetyChecker(Protocol):
    """It may also have `to(device)`."""

    def check_text_safety(self, prompt: str) -> bool: ...

    def check_video_safety(self, frames: np.ndarray) -> np.ndarray | bool | None: ...


class Movable(Protocol):
    def to(self, device: torch.device, /) -> object: ...


class MiniatureChecker:
    """Passes everything. The miniature makes only shapes, and holds none of NVIDIA's weights."""

    def to(self, device: torch.device | str) -> "MiniatureChecker":
        return self

    def check_text_safety(self, prompt: str) -> bool:
        return True

    def check_video_safety(self, frames: np.ndarray) -> np.ndarray:
        return frames


class Guardrail:
    """A checker in host memory, of which a check brings to the device only the part that it needs.

    With `keeps_video_part`, that part then stays, for an environment that checks at every step.
    """

    def __init__(self, checker: SafetyChecker, device: torch.device, keeps_video_part: bool = False) -> None:
        self._checker = checker
        self._device = device
        self._keeps_video_part = keeps_video_part
        self._kept: list[Movable] = []

    def check_prompts(self, prompts: Iterable[str]) -> None:
        with self._on_device("text_guardrail"):
            for prompt in dict.fromkeys(prompts):
                answer = self._checker.check_text_safety(prompt)
                if not isinstance(answer, bool | np.bool_):
                    raise InputError(f"check_text_safety must return True or False, and returned {answer!r}")
                if not answer:
                    raise InputError(f"the safety checker refuses the prompt {prompt!r}: reword it, or leave it out")

    def check_video(self, frames: np.ndarray) -> np.ndarray:
        """uint8 [frames, height, width, 3] as it may be shown: NVIDIA's checker pixelates faces."""
        shown = frames.copy()
        self.check_in_place([shown])
        return shown

    def checked_frames(self, frames: np.ndarray) -> Iterator[np.ndarray]:
        """As `check_video`, but the check is made only when the first frame is asked for."""
        yield from self.check_video(frames)

    def check_in_place(self, videos: Iterable[np.ndarray]) -> None:
        """The checker is moved once for them all. Raises BlockedError if it blocks any."""
        with self._on_device("video_guardrail", keep=self._keeps_video_part):
            for frames in videos:
                frames[:] = self._check(frames)

    def _check(self, frames: np.ndarray) -> np.ndarray:
        checked = self._checker.check_video_safety(frames)
        if checked is None or checked is False:
            raise BlockedError("the safety checker blocked the video")
        if np.shape(checked) != frames.shape or np.asarray(checked).dtype != np.uint8:
            raise InputError(
                "check_video_safety must return uint8 frames of the shape it was given, or None to block them"
            )
        return np.asarray(checked)

    @contextmanager
    def _on_device(self, part: str, keep: bool = False) -> Iterator[None]:
        """`part` is a name in NVIDIA's checker. Any other checker moves as a whole."""
        models = getattr(getattr(self._checker, part, None), "models", [self._checker])
        to_move = [model for model in models if hasattr(model, "to") and model not in self._kept]
        try:
            for model in to_move:
                model.to(self._device)
            if keep:
                self._kept += to_move
            with torch.no_grad(), _failing_closed():
                yield
        finally:
            for model in to_move:
                if model not in self._kept:
                    model.to(torch.device("cpu"))


class _CaughtErrors(logging.Handler):
    """Collects the errors that were being handled when something was logged."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.errors: list[BaseException] = []
        self.outer_error = sys.exc_info()[1]

    def emit(self, record: logging.LogRecord) -> None:
        error = sys.exc_info()[1]
        if error and error is not self.outer_error:
            self.errors.append(error)


@contextmanager
def _failing_closed() -> Iterator[None]:
    """NVIDIA's checker logs an error of its own, such as a lack of memory, and then passes what it has not checked."""
    names = [name for name in logging.root.manager.loggerDict if name.startswith("cosmos_guardrail")]
    caught = _CaughtErrors()
    with ExitStack() as on_exit:
        for name in names:
            logging.getLogger(name).addHandler(caught)
            on_exit.callback(logging.getLogger(name).removeHandler, caught)
        yield
    if caught.errors:
        raise InputError(f"the safety checker failed, so nothing may be shown: {caught.errors[0]!r}")


def find_checker(model: str | Path, spec: str | None) -> Callable[[], SafetyChecker]:
    """The checker's class for a model's name or folder. Loads no weights, so it suits a check at start-up."""
    is_for_miniature = model == "miniature" or (Path(model).is_dir() and is_miniature(Path(model)))
    if not spec and is_for_miniature:
        return MiniatureChecker
    if not spec and importlib.util.find_spec("cosmos_guardrail") is None:
        raise InputError(
            "NVIDIA's licence requires a guardrail on this model's videos: run `pip install cosmos_guardrail`,"
            " or name your own with --safety_checker module:Class"
        )
    checker = _import_checker(spec or NVIDIA_CHECKER)
    if checker is MiniatureChecker and not is_for_miniature:
        raise InputError(f"{spec} checks nothing, so it serves only the miniature: run `pip install cosmos_guardrail`")
    return checker


def load_safety_checker(model_dir: Path, spec: str | None) -> SafetyChecker:
    checker = find_checker(model_dir, spec)
    try:
        with current_folder_importable(), autograd_preserved(), _loading_to_host():
            return _without_catching(checker())
    except OSError as error:
        advice = "" if spec else "Accept the licence of nvidia/Cosmos-1.0-Guardrail on the Hub, run `hf auth login`. "
        cause = " ".join(str(error).split())
        raise InputError(f"the safety checker cannot load its files. {advice}({cause})") from error


def _without_catching(checker: SafetyChecker) -> SafetyChecker:
    """Have NVIDIA's language model raise its errors, whatever the process has done to logging."""
    for model in getattr(getattr(checker, "text_guardrail", None), "safety_models", ()):
        if hasattr(model, "extract_label_and_categories"):
            model.is_safe = model.extract_label_and_categories
    return checker


def _import_checker(spec: str) -> Callable[[], SafetyChecker]:
    try:
        with current_folder_importable(), autograd_preserved():
            checker = pkgutil.resolve_name(str(spec))
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"cannot import the safety checker {spec} ({error}): --safety_checker takes module:Class"
        ) from error
    if not callable(checker) or not all(hasattr(checker, check) for check in CHECKS):
        raise InputError(f"the safety checker {spec} must be a class with {CHECKS[0]}(prompt) and {CHECKS[1]}(frames)")
    return checker


@contextmanager
def autograd_preserved() -> Iterator[None]:
    """Importing cosmos_guardrail, as the stock pipeline's module does, switches gradients off for good."""
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        yield


@contextmanager
def current_folder_importable() -> Iterator[None]:
    """The user's module is likely there, and a script's path lacks it."""
    if "" in sys.path:
        yield
        return
    sys.path.append("")
    try:
        yield
    finally:
        sys.path.remove("")


@contextmanager
def _loading_to_host() -> Iterator[None]:
    """cosmos_guardrail calls torch.load without map_location: tensors saved from a GPU would go to GPU 0, or fail."""
    load = torch.load
    torch.load = functools.partial(load, map_location="cpu")
    try:
        yield
    finally:
        torch.load = load
