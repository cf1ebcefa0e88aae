"""Run one check in this process, and write its lines as they come, so that a crash keeps those before it."""

import pkgutil
import sys
from pathlib import Path

from cosmos25.cli.libraries import check_versions, import_libraries

SKIPPED_STATUS = 77


def missing_library(error: BaseException | None) -> str | None:
    """Diffusers and Transformers wrap a failed import in an error of their own."""
    if isinstance(error, ModuleNotFoundError) and error.name and not error.name.startswith("cosmos25"):
        return error.name.partition(".")[0]
    return missing_library(error.__cause__) if error else None


def run(function: str, scratch: Path, lines: Path) -> None:
    with lines.open("a", encoding="utf-8") as file:
        try:
            check_versions()
            import_libraries()
            for line in pkgutil.resolve_name(function)(scratch):
                print(line, file=file, flush=True)
        except (ImportError, RuntimeError) as error:
            if not (library := missing_library(error)):
                raise
            print(f"\nThis check needs `{library}`, which is not installed.", file=file)
            sys.exit(SKIPPED_STATUS)


if __name__ == "__main__":
    run(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
