"""Import this before the libraries. It names those that are too old, and brings in the rest quietly and quickly."""

import gc
import importlib.metadata
import logging
import os
import shlex
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from cosmos25.errors import fail

OVERRIDE = "COSMOS25_ALLOW_OLD_LIBRARIES"
# By logger: what importing Diffusers prints whenever torchao is installed. Neither concerns us.
IMPORT_NOISE = {
    "torch.utils._pytree": "Calling register_constant() on Enum subclasses is deprecated",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor objects",
}


def requirements() -> list[Requirement]:
    """From requirements.txt, which lies beside the package in a clone and inside it in the wheel."""
    package = Path(__file__).parents[1]
    file = next(filter(Path.is_file, [package / "requirements.txt", package.parent / "requirements.txt"]), None)
    found = []
    for line in file.read_text("utf-8-sig", errors="replace").splitlines() if file else []:
        with suppress(InvalidRequirement):  # a user may have added comments, or pip's own options
            found.append(Requirement(line.partition("#")[0].strip()))
    return found


def check_versions() -> None:
    """A missing library passes: not every script needs every one, and its import names it."""
    outdated = {}
    for needed in requirements():
        found = next(iter(importlib.metadata.distributions(name=needed.name)), None)
        if found and not needed.specifier.contains(found.version, prereleases=True):
            outdated[str(needed)] = f"{needed.name} {found.version}"
    if outdated and not os.getenv(OVERRIDE):
        fail(
            f"older than cosmos25 was tested with: {', '.join(outdated.values())}."
            f" Run `pip install {shlex.join(outdated)}`, or set {OVERRIDE}=1 to try as it is"
        )


def is_news(record: logging.LogRecord) -> bool:
    return IMPORT_NOISE[record.name] not in str(record.msg)


def import_model_libraries() -> None:
    """They make a host of objects that live for good. Sweeping those again and again is a quarter of the start-up."""
    for name in IMPORT_NOISE:
        logging.getLogger(name).addFilter(is_news)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        from diffusers import CosmosTransformer3DModel  # noqa: F401
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


check_versions()
import_model_libraries()
