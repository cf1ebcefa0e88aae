"""The safety check that NVIDIA's licence asks for, on every prompt and every video."""

import functools
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cosmos25.errors import InputError
from cosmos25.model.files import is_miniature

NVIDIA_CHECKER = "cosmos_guardrail:CosmosSafetyChecker"
CHECKS = ("check_text_safety", "check_video_safety")


class BlockedError(RuntimeError):
    """The safety checker does not let a video be shown."""


class MiniatureChecker:
    """Passes everything. The miniature draws only shapes, and holds none of NVIDIA's weights."""

    def to(self, device: torch.device | str) -> "MiniatureChecker":
        return self

    def check_text_safety(self, prompt: str) -> bool:
        return True

    def check_video_safety(self, frames: np.ndarray) -> np.ndarray:
        return frames


@contextmanager
def autograd_preserved() -> Iterator[None]:
    """Importing cosmos_guardrail, as the stock pipeline's module does, switches gradients off for good."""
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        yield


@contextmanager
def _loading_to_host() -> Iterator[None]:
    """cosmos_guardrail calls torch.load without map_location: tensors saved from a GPU would go to GPU 0, or fail."""
    load = torch.load
    torch.load = functools.partial(load, map_location="cpu")
    try:
        yield
    finally:
        torch.load = load


def find_checker(model: str | Path, spec: str | None) -> Callable[[], Any]:
    """The checker's class for a model's name or folder. Loads no weights, so it suits a check at start-up."""
    for_miniature = model == "miniature" or (Path(model).is_dir() and is_miniature(Path(model)))
    if not spec and for_miniature:
        return MiniatureChecker
    if not spec and importlib.util.find_spec("cosmos_guardrail") is None:
        raise InputError(
            "NVIDIA's licence requires a guardrail on this model's videos: run `pip install cosmos_guardrail`,"
            " or name your own with --safety_checker module:Class"
        )
    spec = spec or NVIDIA_CHECKER
    if "" not in sys.path:  # the user's module is likely in the current folder, which a script's path lacks
        sys.path.append("")
    try:
        with autograd_preserved():
            checker = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"cannot import the safety checker {spec} ({error}): --safety_checker takes module:Class"
        ) from error
    if not callable(checker) or not all(hasattr(checker, check) for check in CHECKS):
        raise InputError(f"the safety checker {spec} must be a class with {CHECKS[0]}(prompt) and {CHECKS[1]}(frames)")
    if checker is MiniatureChecker and not for_miniature:
        raise InputError(f"{spec} checks nothing, so it serves only the miniature: run `pip install cosmos_guardrail`")
    return checker


def load_safety_checker(model_dir: Path, spec: str | None) -> Any:
    checker = find_checker(model_dir, spec)
    try:
        with autograd_preserved(), _loading_to_host():
            return checker()
    except OSError as error:
        advice = "" if spec else "Accept the licence of nvidia/Cosmos-1.0-Guardrail on the Hub, run `hf auth login`. "
        raise InputError(
            f"the safety checker cannot load its files. {advice}({' '.join(str(error).split())})"
        ) from error


class Guardrail:
    """A checker that rests on the host, and visits the device only to work.

    The stock pipeline checks no prompt that comes encoded, and no video unless the checker is NVIDIA's own class. So
    it gets this object, which it leaves alone, and its callers make both checks here.
    """

    def __init__(self, checker: Any, device: torch.device) -> None:
        self._checker, self._device = checker, device

    def to(self, device: torch.device) -> "Guardrail":
        """The pipeline asks for this before denoising, which is when device memory is scarcest."""
        return self

    def check_prompts(self, prompts: list[str]) -> None:
        with self._on_device():
            for prompt in dict.fromkeys(prompts):
                if not self._checker.check_text_safety(prompt):
                    raise InputError(f"the safety checker refuses the prompt {prompt!r}: reword it, or leave it out")

    def check_video(self, frames: np.ndarray) -> np.ndarray | None:
        """uint8 [frames, height, width, 3] as it may be shown (NVIDIA's checker blurs faces), or None."""
        with self._on_device():
            return self._checked(frames)

    def check_batch(self, videos: np.ndarray) -> None:
        """In place, on one visit to the device."""
        with self._on_device():
            for video in videos:
                if (checked := self._checked(video)) is None:
                    raise BlockedError("the safety checker blocked the video")
                video[:] = checked

    def _checked(self, frames: np.ndarray) -> np.ndarray | None:
        checked = self._checker.check_video_safety(frames)
        if checked is None or checked is False:
            return None
        if np.shape(checked) != frames.shape or np.asarray(checked).dtype != np.uint8:
            raise InputError(
                "check_video_safety must return uint8 frames of the shape it was given, or None to block them"
            )
        return np.asarray(checked)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        move = getattr(self._checker, "to", lambda device: None)
        try:
            move(self._device)
            with torch.no_grad():
                yield
        finally:
            move(torch.device("cpu"))
