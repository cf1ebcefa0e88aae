"""Check cosmos25 on this machine's GPU, offline and without NVIDIA's weights, and write a report for a bug tracker.

Without a GPU the same checks run on the CPU at a small size.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import STDOUT
from typing import NamedTuple

import psutil

from cosmos25.checkup.part import SKIPPED_STATUS
from cosmos25.cli.startup import install_error_hooks
from cosmos25.errors import InputError
from cosmos25.storage.outputs import check_replaceable, claim, write_file

REPORT = "check-gpu.md"
LOG_LINES_SHOWN = 25
OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}


class Part(NamedTuple):
    title: str
    function: str  # module:name, of a generator of Markdown lines
    share: int  # of the time. What one part leaves goes to those after it.


PARTS = {
    "machine": Part("The machine", "cosmos25.checkup.machine:describe", 4),
    "training": Part("The quickstart's training", "cosmos25.checkup.runs:quickstart", 9),
    "resume": Part("Resuming", "cosmos25.checkup.runs:resume", 5),
    "agreement": Part("Tuned against stock", "cosmos25.checkup.steps:agreement", 4),
    "compiled": Part("Compiled, with some blocks recomputed", "cosmos25.checkup.steps:compiled", 14),
    "environment": Part("A step of the environment", "cosmos25.checkup.runs:environment", 10),
    "ranks": Part("Two processes", "cosmos25.checkup.runs:two_ranks", 10),
    "ddp_memory": Part("A full fine-tune's memory under DDP", "cosmos25.checkup.runs:ddp_memory", 6),
    "memory": Part("Counted against measured memory", "cosmos25.checkup.steps:memory", 5),
    "speed": Part("The step beside its peers", "cosmos25.checkup.steps:speed", 16),
}


class Outcome(NamedTuple):
    title: str
    result: str
    seconds: float
    details: str


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cosmos25-check-gpu", description=__doc__)
    add = parser.add_argument
    add("--output_dir", type=Path, default="outputs", help=f"Where to write {REPORT} (default: %(default)s).")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="Run only these checks.")
    add("--minutes", type=float, default=12, help="Stop checks that pass their share of this (default: %(default)s).")
    args = parser.parse_args(argv)
    if not 0 < args.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    return args


def run_part(part: Part, scratch: Path, limit: float) -> Outcome:
    """In a process of its own: after a CUDA error nothing else works in that process."""
    lines, log = scratch / "lines.md", scratch / "log.txt"
    lines.write_bytes(b"")
    command = [sys.executable, "-m", "cosmos25.checkup.part", part.function, str(scratch), str(lines)]
    environment = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(scratch / "datasets")}
    started = time.monotonic()
    with log.open("wb") as output:
        process = psutil.Popen(command, stdout=output, stderr=STDOUT, env=environment)
        try:
            status = process.wait(limit)
        except psutil.TimeoutExpired:
            status = None
        finally:
            stop(process)
    details = lines.read_text("utf-8")
    result = {0: "passed", SKIPPED_STATUS: "skipped", None: "timed out"}.get(status, "FAILED")
    if status is None:
        details += "\nThis check ran out of time. Run it alone with --parts, or raise --minutes.\n"
    if status not in (0, SKIPPED_STATUS):
        tail = log.read_text("utf-8", errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        details += "\nThe end of its log:\n\n" + "".join(f"    {line}\n" for line in tail)
    return Outcome(part.title, result, time.monotonic() - started, details.replace(str(scratch), "SCRATCH"))


def stop(process: psutil.Process) -> None:
    """With the compiler's and the decoder's workers."""
    with suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def render(outcomes: Sequence[Outcome]) -> str:
    lines = ["# cosmos25 check", "", "| check | result | seconds |", "|---|---|---|"]
    lines += [f"| {each.title} | {each.result} | {each.seconds:.0f} |" for each in outcomes]
    lines += [f"\n## {each.title}: {each.result}\n\n{each.details.strip()}" for each in outcomes]
    return "\n".join([*lines, ""]).replace(f"{Path.home()}{os.sep}", f"~{os.sep}")


def check(parts: Sequence[Part], output_dir: Path, seconds: float) -> None:
    check_replaceable(output_dir, [REPORT])
    deadline, outcomes = time.monotonic() + seconds, []
    with tempfile.TemporaryDirectory(prefix="cosmos25-check-") as scratch:
        for place, part in enumerate(parts):
            print(f"{part.title}: ", end="", flush=True)
            limit = (deadline - time.monotonic()) * part.share / sum(later.share for later in parts[place:])
            outcomes.append(run_part(part, Path(scratch), max(limit, 0)))
            print(f"{outcomes[-1].result}, after {outcomes[-1].seconds:.0f} s", flush=True)
            claim(output_dir / REPORT)
            write_file(output_dir / REPORT, render(outcomes).encode())  # after each, so that Ctrl-C keeps the others
    if unfinished := [each.title for each in outcomes if each.result not in ("passed", "skipped")]:
        raise InputError(
            f"these checks did not pass: {'; '.join(unfinished)}. The details are in {output_dir / REPORT}"
        )
    print(f"The report is in {output_dir / REPORT}")


def main() -> None:
    install_error_hooks()
    args = parse_args()
    check([part for name, part in PARTS.items() if name in args.parts], args.output_dir, 60 * args.minutes)
