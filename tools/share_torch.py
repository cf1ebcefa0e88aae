"""Let a new virtual environment use this Python's torch, and print the pins that keep pip from replacing it.

    python tools/share_torch.py .venv

Without a torch it does nothing. This Python's packages come last on the new environment's path, and are never changed.
"""

import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path


def share_torch(environment: Path) -> list[str]:
    root = environment.resolve()
    ours = [found for name in ("torch", "torchvision") for found in list(distributions(name=name))[:1]]
    if ours and Path(sys.prefix).resolve() != root:
        packages = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": str(root)}))
        folders = dict.fromkeys(str(found.locate_file("")) for found in ours)
        (packages / "shared-torch.pth").write_text("".join(f"{folder}\n" for folder in folders), "utf-8")
    return [f"{found.name}=={found.version}" for found in ours]


if __name__ == "__main__":
    print(*share_torch(Path(sys.argv[1])))
