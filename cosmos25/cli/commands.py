"""The `cosmos25-*` commands: each runs one of the scripts."""

import runpy
from pathlib import Path


def script_path(name: str) -> Path:
    """A script by its name in a checkout. The wheel puts `cosmos25_` before those whose names could clash."""
    root = Path(__file__).parents[2]
    prefixed = root / f"cosmos25_{name}"
    return prefixed if prefixed.exists() else root / name


def run_script(name: str) -> None:
    runpy.run_path(str(script_path(name)), run_name="__main__")


def preprocess() -> None:
    run_script("preprocess.py")


def train() -> None:
    run_script("train_cosmos25_t2w.py")


def train_lora() -> None:
    run_script("train_cosmos25_t2w_lora.py")


def generate() -> None:
    run_script("generate.py")


def export() -> None:
    run_script("export.py")


def quickstart() -> None:
    run_script("quickstart.py")


def quickstart_robot() -> None:
    run_script("quickstart_robot.py")
