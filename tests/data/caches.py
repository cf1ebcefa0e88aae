"""Run preprocess.py, and read what it made."""

import json

import pandas as pd

import preprocess
from cosmos25.data.cache.builder import CacheBuilder
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.cache.summary import summarize
from cosmos25.data.clip import Bucket


def run(dataset, cache, *flags):
    """One clip of the miniature's shape from each video, unless the flags say otherwise."""
    fixed = ["--pretrained_model_name_or_path", "miniature", "--allow_skipped"]
    if "--buckets" not in flags:
        fixed += ["--height", 32, "--width", 32, "--num_frames", 9]
    if not {"--action_column", "--window_stride"} & set(flags):
        fixed += ["--max_windows", 1]
    run_with_defaults(dataset, cache, *fixed, *flags)


def run_with_defaults(dataset, cache, *flags):
    preprocess.main(preprocess.parse_args(list(map(str, ["--dataset_name", dataset, "--output_dir", cache, *flags]))))


def index(cache, split="train"):
    return pd.read_parquet(cache / json.loads((cache / "manifest.json").read_text())["index"][split])


def content(cache):
    """Every byte that a trainer reads."""
    rows = index(cache)
    names = ["manifest.json", *rows.latent_file, *rows.text_files.explode()]
    return {name: (cache / name).read_bytes() for name in names}


def manifest(cache):
    return json.loads((cache / "manifest.json").read_text())


def preview(dataset, cache, *, num_frames=9, height=32, width=32, decode=True, **flags):
    """The plan that a dry run describes."""
    flags = {"allow_skipped": True} | ({} if flags.get("action_column") else {"max_windows": 1}) | flags
    options = CacheOptions(str(dataset), output_dir=cache, buckets=[Bucket(num_frames, height, width)], **flags)
    plan = CacheBuilder(options).preview(decode=decode)
    plan.check_usable()
    return plan


def summary_of(plan):
    return summarize(plan).text
