"""What the quickstarts share: they run the real scripts, and show each command as a user would type it."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from cosmos25.cli.commands import as_words, script_path
from cosmos25.errors import InputError
from cosmos25.storage.outputs import check_replaceable, claim, failing_to_write


def start_afresh(folder: Path, names: Sequence[str]) -> None:
    """Remove what an earlier command made under these names, in this order, and refuse if somebody else did."""
    check_replaceable(folder, names)
    with failing_to_write(folder):
        for name in names:
            claim(folder / name)
            if (folder / name).is_dir():
                shutil.rmtree(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)


def as_typed(script: str) -> str:
    """A script as it is named from here: a file in a clone, and otherwise an installed module."""
    return script if Path(script).exists() else f"-m {script_path(script).stem}"


def run(script: str, *, quietly: bool = False, **flags: object) -> None:
    words = as_words(**flags)
    print(f"\n$ python {as_typed(script)} {shlex.join(words)}", flush=True)
    result = subprocess.run([sys.executable, script_path(script), *words], capture_output=quietly, text=True)
    if result.returncode:
        raise InputError(f"{script} failed: {result.stderr or 'its message is above'}")
