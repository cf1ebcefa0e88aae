"""Run preprocess.py, and read what it made."""

import json

import pandas as pd

import preprocess
from cosmos25.data.cache.builder import CacheBuilder
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.cache.summary import summarize
from cosmos25.data.clip import Bucket


def run(dataset, cache, *flags):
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
    options = CacheOptions(str(dataset), output_dir=cache, buckets=[Bucket(num_frames, height, width)], **flags)
    plan = CacheBuilder(options).preview(decode=decode)
    plan.check_usable()
    return plan


def summary_of(plan):
    return summarize(plan).text
