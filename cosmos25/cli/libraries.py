"""Name the libraries that are too old, and import the rest quietly."""

import importlib.metadata
import importlib.util
import logging
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from cosmos25.errors import InputError

OVERRIDE = "COSMOS25_ALLOW_OLD_LIBRARIES"
# The first version that can work, and what earlier ones lack. Any other version below its floor is merely untested.
KNOWN_TO_BREAK = {
    "torch": ("2.6", "FSDP2's fully_shard is missing"),
    "diffusers": ("0.39", "Cosmos cannot load or save a LoRA"),
    "av": ("14.3", "the durations of frames are unknown"),
    "chardet": ("6.0", "the encoding of caption files cannot be detected"),
}
# By logger: what importing Diffusers prints whenever torchao is installed. None of it concerns us.
IMPORT_NOISE = {
    "torchao": "Skipping import of cpp extensions",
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
    broken, untested = {}, []
    for needed in requirements():
        found = next(iter(importlib.metadata.distributions(name=needed.name)), None)
        if not found or needed.specifier.contains(found.version, prereleases=True):
            continue
        first_working, problem = KNOWN_TO_BREAK.get(needed.name, ("0", ""))
        if Version(found.version).release < Version(first_working).release:
            broken[str(needed)] = f"{problem} in {needed.name} {found.version}"
        else:
            untested.append(f"{needed.name} {found.version}")
    if os.getenv(OVERRIDE):
        return
    if broken:
        raise InputError(
            f"{'; '.join(broken.values())}. Run `pip install {shlex.join(broken)}`, or set {OVERRIDE}=1 to try as it is"
        )
    if untested:
        logging.getLogger(__name__).warning(
            f"Older than cosmos25 was tested with, but continuing: {', '.join(untested)}"
        )


def is_not_import_noise(record: logging.LogRecord) -> bool:
    return IMPORT_NOISE[record.name] not in str(record.msg)


def import_bitsandbytes_quietly() -> None:
    """PEFT imports it in every run. It then reports on its backends, and on newer CPUs downloads a 4-bit kernel.

    Its silence hides nothing from a run that uses it: a backend that did not load raises the same message on use.
    """
    logging.getLogger("bitsandbytes").setLevel(logging.CRITICAL)
    if "kernels" not in sys.modules and importlib.util.find_spec("bitsandbytes"):
        sys.modules["kernels"] = None  # type: ignore[assignment]  # makes importing the downloader fail
        try:
            importlib.import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]


def check_torchvision() -> None:
    """Transformers would report one that does not suit torch as a missing language model."""
    if not importlib.util.find_spec("torchvision"):
        return
    try:
        importlib.import_module("torchvision")
    except RuntimeError as error:
        raise InputError(
            f"torchvision was built for another torch ({error}): install both in one call, from the same index"
        ) from error


def import_libraries() -> None:
    """Import Diffusers and what it brings in, without the lines that they print."""
    for name in IMPORT_NOISE:
        logging.getLogger(name).addFilter(is_not_import_noise)
    check_torchvision()
    import_bitsandbytes_quietly()
    importlib.import_module("diffusers.models.transformers.transformer_cosmos")
