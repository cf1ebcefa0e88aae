"""Time and memory for a large LeRobot dataset, with decoding and the VAE left out.

    python benchmarks/data_episodes.py /a/scratch/folder

Every episode gives 30 clips, as DROID's do on average. The default size takes 1.2 million small files.
"""

import argparse
import json
import multiprocessing
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from data_scale import peak_megabytes

from cosmos25.storage.video_writer import write_mp4

CAMERA, FPS, SIDE, JOINTS = "observation.images.front", 15, 16, 7
NUM_FRAMES, CLIPS = 13, 30
LENGTH = CLIPS * (NUM_FRAMES - 1) + 1
IN_A_VIDEO = 50


def write_dataset(folder: Path, count: int) -> None:
    """In LeRobot's v3.0, with all episodes in one data file."""
    write_mp4(folder / "blank.mp4", np.full((IN_A_VIDEO * LENGTH, SIDE, SIDE, 3), 128, np.uint8), FPS)
    for name in ("videos", "data", "meta/episodes"):
        (folder / name).mkdir(parents=True)
    for number in range(-(-count // IN_A_VIDEO)):  # An empty box at the end makes each copy another video.
        box = (16).to_bytes(4, "big") + b"free" + number.to_bytes(8, "big")
        (folder / f"videos/{number}.mp4").write_bytes((folder / "blank.mp4").read_bytes() + box)
    episode = np.arange(count)
    actions = np.random.default_rng(0).random(count * LENGTH * JOINTS, np.float32)
    rows = {"episode_index": episode.repeat(LENGTH), "frame_index": np.tile(np.arange(LENGTH), count)}
    rows["action"] = pa.FixedSizeListArray.from_arrays(actions, JOINTS)
    pq.write_table(pa.table(rows), folder / "data/0.parquet")
    start = episode % IN_A_VIDEO * LENGTH / FPS
    video = {"chunk_index": 0, "file_index": episode // IN_A_VIDEO, "from_timestamp": start}
    video["to_timestamp"] = start + LENGTH / FPS
    episodes = {"episode_index": episode, "length": LENGTH, "tasks": [["Tidy the table."]] * count}
    episodes |= {"data/chunk_index": 0, "data/file_index": 0}
    episodes |= {f"videos/{CAMERA}/{key}": values for key, values in video.items()}
    pd.DataFrame(episodes).to_parquet(folder / "meta/episodes/0.parquet")
    info = {"codebase_version": "v3.0", "fps": FPS}
    info["features"] = {CAMERA: {"dtype": "video"}, "action": {"dtype": "float32", "shape": [JOINTS]}}
    info |= {"data_path": "data/{file_index}.parquet", "video_path": "videos/{file_index}.mp4"}
    (folder / "meta/info.json").write_text(json.dumps(info))


def measure(dataset: Path, cache: Path | None) -> str:
    """Without a cache, it only lists. The time is after imports, and the memory is the whole process's."""
    import torch

    from cosmos25.data.cache.builder import CacheBuilder
    from cosmos25.data.cache.options import CacheOptions
    from cosmos25.data.clip import Bucket
    from cosmos25.data.samples import DatasetOptions
    from cosmos25.data.sources.layouts import read_dataset

    pixels, latents = np.full((NUM_FRAMES, SIDE, SIDE, 3), 128, np.uint8), torch.ones(16, 4, 2, 2)
    options = DatasetOptions(str(dataset), action_column=["action"])
    began, cpu_began = time.perf_counter(), time.process_time()
    with (
        mock.patch("cosmos25.data.cache.encoding.read_clips", lambda clips, _: ((clip, pixels) for clip in clips)),
        mock.patch("cosmos25.data.cache.encoding.static_kind", lambda _: ""),
        mock.patch("cosmos25.model.encoders.encode_clips", lambda _, clips: [latents] * len(clips)),
    ):
        if cache:
            buckets = [Bucket(NUM_FRAMES, SIDE, SIDE)]
            CacheBuilder(CacheOptions(**vars(options), output_dir=cache, buckets=buckets)).build()
            result = f"{pq.read_metadata(next(cache.glob('index/train-*'))).num_rows:,} clips"
        else:
            result = f"{len(read_dataset(options).samples):,} episodes"
    times = f"{time.perf_counter() - began:.1f} s, {time.process_time() - cpu_began:.1f} s of CPU"
    return f"{times}, {peak_megabytes():,.0f} MB; {result}"


def main(args: argparse.Namespace) -> None:
    dataset, cache = args.folder / f"robot-{args.episodes}", args.folder / f"cache-{args.episodes}"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        if not dataset.exists():
            pool.apply(write_dataset, (dataset, args.episodes))
        for run in args.runs:
            print(f"{run}: {pool.apply(measure, (dataset, None if run == 'listing' else cache))}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="The dataset and its cache are kept here.")
    parser.add_argument("--episodes", type=int, default=20_000)
    parser.add_argument("--runs", nargs="+", default=["listing", "first", "second"])
    main(parser.parse_args())
