"""The `cosmos25-*` commands: each runs one of the scripts."""

import runpy
from functools import partial
from pathlib import Path


def script_path(name: str) -> Path:
    """A script by its name in a checkout. The wheel puts `cosmos25_` before those whose names could clash."""
    root = Path(__file__).parents[2]
    prefixed = root / f"cosmos25_{name}"
    return prefixed if prefixed.exists() else root / name


def as_words(**flags: object) -> list[str]:
    words = []
    for flag, value in flags.items():
        values = value if isinstance(value, list) else [value]
        words += [f"--{flag}", *map(str, values)]
    return words


def run_script(name: str) -> None:
    runpy.run_path(str(script_path(name)), run_name="__main__")


preprocess = partial(run_script, "preprocess.py")
train = partial(run_script, "train_cosmos25_t2w.py")
train_lora = partial(run_script, "train_cosmos25_t2w_lora.py")
generate = partial(run_script, "generate.py")
compare = partial(run_script, "compare.py")
evaluate = partial(run_script, "evaluate.py")
export = partial(run_script, "export.py")
quickstart = partial(run_script, "quickstart.py")
quickstart_robot = partial(run_script, "quickstart_robot.py")
