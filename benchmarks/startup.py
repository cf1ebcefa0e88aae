"""Time and memory from the end of the imports to step 1, on an index of a million rows."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cosmos25.cli.commands import script_path
from cosmos25.model import shapes


def write_cache(folder: Path, rows: int) -> None:
    """Eight real clips behind `rows` rows, each with its own name and a 200-character caption."""
    shapes.write_clips(folder / "clips", 8, seed=0)
    flags = ["--dataset_name", folder / "clips", "--output_dir", folder / "cache"]
    subprocess.run([sys.executable, script_path("preprocess.py"), *map(str, flags)], check=True, capture_output=True)
    index = folder / "cache" / json.loads((folder / "cache" / "manifest.json").read_text())["index"]["train"]
    small = pq.read_table(index)
    with pq.ParquetWriter(index, small.schema) as writer:
        for start in range(0, rows, 10_000):
            numbers = range(start, min(rows, start + 10_000))
            part = small.take([number % 8 for number in numbers]).to_pydict()
            part["source"] = [f"videos/{number:07}.mp4" for number in numbers]
            part["caption"] = [f"{number:07} " * 25 for number in numbers]
            part["captions"] = [[caption] for caption in part["caption"]]
            writer.write_table(pa.table(part, schema=small.schema))


def measure(folder: Path) -> None:
    import datasets

    import train_cosmos25_t2w_lora as trainer

    datasets.config.HF_DATASETS_CACHE = folder / "datasets"  # cold, as for a first run
    flags = ["--dataset_name", folder / "cache", "--output_dir", folder / "run", "--max_train_steps", 1]
    args = trainer.parse_args([str(flag) for flag in flags])
    started, memory = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    trainer.main(args)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) * 1024
    print(f"A one-step run took {time.perf_counter() - started:.1f} s and {grown / 1e9:.2f} GB more memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write_cache(Path(scratch), options.rows)
            subprocess.run([sys.executable, __file__, "--measure", scratch], check=True)  # with its own peak memory
