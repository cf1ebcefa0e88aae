"""Run preprocess.py, and read what it made."""

import json

import pandas as pd

import preprocess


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
