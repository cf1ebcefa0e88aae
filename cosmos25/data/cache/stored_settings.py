"""What a cache was made with. It stands wherever a later command types nothing else."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from cosmos25 import migrations
from cosmos25.data.cache.folder import MODEL_FOLDER, CacheFolder
from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.clip import Bucket
from cosmos25.data.frames.decoding import TRAINED_FPS
from cosmos25.data.keys import public_name
from cosmos25.errors import InputError
from cosmos25.model.files import MINIATURE_DIR, fingerprint


def model_of_cache(folder: Path, manifest: Manifest) -> tuple[str, str | None]:
    """Its name and revision. The manifest may be published, so of a model's folder it has only the last part."""
    name = manifest.model or ""
    if name == "miniature" or "/" in name:
        return name, manifest.revision
    path = CacheFolder(folder).read_record(MODEL_FOLDER).get(name)
    if path and Path(path).is_dir():
        return path, None
    if manifest.fingerprints.get("vae") == fingerprint(MINIATURE_DIR, "vae"):
        return "miniature", None
    raise InputError(
        f"the cache {folder} was made with a model in a folder called {name!r}: name that with"
        " --pretrained_model_name_or_path"
    )


def with_stored_settings(options: CacheOptions) -> CacheOptions:
    manifest = CacheFolder(options.output_dir).last_manifest()
    version = min(options.defaults_version, manifest.defaults_version) if manifest else options.defaults_version
    earlier = migrations.earlier_data_defaults(version, has_actions=bool(options.action_column))
    untyped: dict = {name: value for name, value in earlier.items() if getattr(options, name) is None}
    options = replace(options, defaults_version=version, **untyped)
    if not manifest:
        return options
    if not (options.vae_dtype or options.vae_tiling):
        options = replace(options, vae_dtype=manifest.vae_dtype or "fp32", vae_tiling=manifest.vae_tiling)
    if not manifest.actions and manifest.fps <= TRAINED_FPS:
        options = replace(options, default_fps=options.default_fps or manifest.fps)

    is_same_model = manifest.model == public_name(options.pretrained_model_name_or_path)
    if options.buckets or not is_same_model:
        return options
    stored = [Bucket.parse(text) for text in manifest.buckets] or _shapes_in_index(options.output_dir, manifest)
    if not manifest.has_automatic_buckets:
        buckets = dict.fromkeys(bucket._replace(**options.typed_sides) for bucket in stored)
        return replace(options, buckets=list(buckets))
    return options if options.typed_sides else replace(options, earlier_buckets=stored)


def _shapes_in_index(folder: Path, manifest: Manifest) -> list[Bucket]:
    """Stills have a single frame in any bucket."""
    try:
        tables = [pd.read_parquet(folder / file, columns=list(Bucket._fields)) for file in manifest.index.values()]
    except (OSError, ValueError) as error:
        raise InputError(
            f"the index of {folder} is damaged, so its shape is unknown: pass --height, --width and --num_frames"
        ) from error
    shapes = sorted({Bucket(*map(int, row)) for table in tables for row in table.drop_duplicates().to_numpy()})
    return [shape for shape in shapes if shape.num_frames > 1] or shapes
