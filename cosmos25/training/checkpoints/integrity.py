"""Tell a whole checkpoint from a damaged one."""

import zipfile
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open

from cosmos25.records.checkpoint_info import CHECKPOINT_FILE, CheckpointInfo, DamagedCheckpointError
from cosmos25.records.run_info import METRICS_FILE

UNCHECKED_FILES = (CHECKPOINT_FILE, METRICS_FILE)  # One holds the checksums, and the other is deleted in time.


def checksums(checkpoint: Path) -> dict[str, str]:
    sums = {}
    for path in filter(Path.is_file, checkpoint.rglob("[!.]*")):
        name = path.relative_to(checkpoint).as_posix()
        if name in UNCHECKED_FILES:
            continue
        digest = xxhash.xxh3_64()
        with path.open("rb") as file:
            while block := file.read(2**22):
                digest.update(block)
        sums[name] = digest.hexdigest()
    return sums


def load_verified(checkpoint: Path) -> CheckpointInfo:
    info = CheckpointInfo.load(checkpoint)
    try:
        if info.files is None:
            damaged = truncated_files(checkpoint)
        else:
            damaged = [name for name, _ in info.files.items() - checksums(checkpoint).items()]
    except (OSError, SafetensorError) as error:
        damaged = [repr(error)]
    damaged = [name for name in damaged if name not in UNCHECKED_FILES]
    if damaged:
        raise DamagedCheckpointError(f"{checkpoint} is damaged ({', '.join(damaged)})")
    return info


def truncated_files(checkpoint: Path) -> list[str]:
    """For a checkpoint without checksums. Safetensors and zip files both know their own length."""
    weights = list(checkpoint.rglob("[!.]*.safetensors"))
    for path in weights:
        safe_open(path, "pt")
    if not weights:
        return ["the weights"]
    return [] if zipfile.is_zipfile(checkpoint / "optimizer.pt") else ["optimizer.pt"]
