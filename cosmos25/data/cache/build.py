"""Build or update a cache: list the data, plan the clips, encode what is missing, publish the index."""

import functools
import logging
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

from cosmos25.data.cache import extras, report, truth
from cosmos25.data.cache.captioning import Captioning
from cosmos25.data.cache.encoding import CacheEncoder
from cosmos25.data.cache.folder import LOOKS, REPORT, CacheFolder, IndexRow, index_file
from cosmos25.data.cache.plan import CacheOptions, ClipPlan, options_from_flags, plan_clips
from cosmos25.data.cache.summary import Summary, bytes_needed, caption_bytes, printable, size_text
from cosmos25.data.clip import Bucket, Clip
from cosmos25.data.keys import public_name
from cosmos25.data.samples import DatasetOptions, Listing, Skip
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.errors import fail
from cosmos25.model.clip_shape import check_clip_shape
from cosmos25.model.files import fingerprint, locate_model
from cosmos25.model.released_configs import released_size
from cosmos25.ranks import is_main, join_processes, on_all, on_main

logger = logging.getLogger(__name__)

SKIPS_IN_AN_ERROR = 20
UNKNOWN = "unknown"


def cache_for_training(dataset_name: str, output_dir: Path, **flags: Any) -> Path:
    """See `_training_options` for the flags. Call it in every process; each returns when the cache is complete."""
    summary = build_cache(*_training_options(dataset_name=dataset_name, output_dir=output_dir, **flags))
    if is_main():
        level = logging.WARNING if summary.needs_attention() else logging.INFO
        logger.log(level, "%s\nSee what the model will see in %s", summary, output_dir / REPORT)
    return output_dir


def plan_for_training(dataset_name: str, output_dir: Path, *, decode: bool = True, **flags: Any) -> Summary:
    """What `cache_for_training` would make, with no weights and no writes. It fails where that would."""
    dataset, options = _training_options(dataset_name=dataset_name, output_dir=output_dir, dry_run=True, **flags)
    summary = build_cache(dataset, options, decode=decode)
    check_usable(summary.clips, summary.skipped, strict=options.strict)
    return summary


def _training_options(
    model: str, height: int, width: int, num_frames: int, **flags: Any
) -> tuple[DatasetOptions, CacheOptions]:
    """The further flags are preprocess.py's."""
    if flags.get("max_windows", 0) is None:
        flags["max_windows"] = 0  # As in CacheOptions, it takes all.
    if unknown := flags.keys() - {field.name for field in fields(DatasetOptions) + fields(CacheOptions)}:
        raise TypeError(f"{min(unknown)} is no flag of preprocess.py")
    flags.update(pretrained_model_name_or_path=model, buckets=[Bucket(num_frames, height, width)])
    return options_from_flags(flags)


def build_cache(dataset: DatasetOptions, options: CacheOptions, *, decode: bool = True) -> Summary:
    """Call it in every process. Bad input fails before anything is written, and before any weights are fetched.

    A dry run decodes the new clips, to find damage, unless `decode` is off.
    """
    if not options.buckets:
        fail("--buckets names no shape: pass FRAMESxHEIGHTxWIDTH, such as 93x480x832")
    for bucket in options.buckets:
        check_clip_shape(**bucket._asdict())
    join_processes()
    cache = CacheFolder(options.output_dir, dry_run=options.dry_run)
    on_main(cache.check_usable)
    listing = _read_in_every_process(dataset)
    model_dir = _locate_configs(options, listing.notes)
    plan = plan_clips(listing, dataset, options, cache)
    _check_plan(plan)
    captioning = Captioning(dataset.caption_model or "", plan)

    parts = ["vae", "text_encoder"] + ([] if options.raw_text else ["projection"])
    if options.dry_run:  # It touches no weights, and takes them to be those that the cache was last made with.
        last = cache.manifest().get("fingerprints", {})
        fingerprints = {part: last.get(part) or UNKNOWN for part in parts}
    else:
        model_dir, fingerprints = _locate_weights(options, parts)
    encoder = CacheEncoder(cache, options, model_dir, fingerprints)

    with ExitStack() as held:
        if not options.dry_run:  # Nothing has been written up to here.
            on_main(lambda: held.enter_context(cache.locked()))
        captioning.caption_clips()
        _check_plan(plan)
        plan.manifest = {
            "model": public_name(options.pretrained_model_name_or_path),
            **plan.manifest,
            "text_features": "raw" if options.raw_text else "projected",
            "fingerprints": fingerprints,
        }
        summary = _encode(plan, encoder, decode=decode)
        rows = defaultdict(list)
        if not summary.uncaptioned_count():
            for clip in plan.clips:
                rows[clip.sample.split].append(encoder.index_row(clip))
            if model_dir and UNKNOWN not in fingerprints.values():
                summary.train_index = index_file("train", rows.get("train", []))
        if not options.dry_run:
            on_main(_publish, summary, rows, encoder, Path(dataset.dataset_name).absolute().name)
    return summary


def _read_in_every_process(dataset: DatasetOptions) -> Listing:
    """Embedded videos are mapped memory, and so cannot be sent. Only the sources are compared."""
    read = functools.cache(lambda: read_dataset(dataset))  # Inside `on_all`, a refusal stops every process.
    if len(set(on_all(lambda: tuple(sample.source for sample in read().samples)))) > 1:
        fail(f"the processes see different files in {dataset.dataset_name}: put it on a disk that all share")
    return read()


def _locate(options: CacheOptions, parts: list[str]) -> Path:
    folders = on_all(locate_model, options.pretrained_model_name_or_path, options.revision, parts)
    return folders[join_processes().process_index]


def _locate_configs(options: CacheOptions, notes: list[str]) -> Path | None:
    """The model's folder, without weights. A dry run can do without NVIDIA's, which needs a login."""
    try:
        return _locate(options, ["tokenizer"])
    except SystemExit as refusal:
        if not (options.dry_run and released_size(options.pretrained_model_name_or_path)):
            raise
        notes.append(
            "Without the model's tokenizer, every caption is counted as new and none is measured."
            f" A real run would stop here with this {refusal}"
        )
        return None


def _locate_weights(options: CacheOptions, parts: list[str]) -> tuple[Path, dict[str, str | None]]:
    """The model's folder, and the fingerprint of each part."""
    model_dir = _locate(options, ["tokenizer", "vae", "text_encoder"] + ([] if options.raw_text else ["transformer"]))
    found = on_main(lambda: {part: fingerprint(model_dir, part) for part in parts})
    if absent := [part for part in parts if found[part] is None]:
        fail(f"{model_dir} has no safetensors weights for its {absent[0]}: pass a whole Cosmos-Predict2.5 pipeline")
    return model_dir, {"projection": None} | found


def _encode(plan: ClipPlan, encoder: CacheEncoder, *, decode: bool) -> Summary:
    cache = encoder.cache
    text_bytes = caption_bytes(encoder.model_dir, raw=plan.options.raw_text)
    new_clips = encoder.missing(plan.clips, encoder.latent_file, "latents")
    if new_videos := encoder.missing(plan.aligned_clips(), encoder.latent_file, "latents"):
        plan.notes.append(f"New clips of aligned videos: {len(new_videos):,}")
    new_captions = encoder.missing(plan.captions(), encoder.text_file, "text")
    if is_main() and not cache.dry_run:  # The summary comes only after hours of encoding.
        needed, skipped = bytes_needed(new_clips, len(new_captions), text_bytes), plan.skipped
        if skipped and needed:
            logger.warning(f"Skipping {len(skipped)}, to be listed at the end. The first is {_lines(skipped[:1])}")
        if needed > (free := cache.free_bytes()):
            logger.warning(f"This needs {size_text(needed)} of disk, and only {size_text(free)} is free.")
    failures = encoder.encode_clips(new_clips + new_videos, plan.clips) if decode else {}
    plan.skip(failures)
    _check_plan(plan)
    captions = plan.captions()
    new_captions = [caption for caption in new_captions if caption in captions]
    encoder.encode_captions(new_captions)
    return Summary(
        **vars(plan),
        new_clips=[clip for clip in new_clips if clip.pixels_key not in failures],
        new_captions=new_captions,
        truncated=on_main(encoder.truncated, captions),
        looks=encoder.looks,
        text_bytes=text_bytes,
        free_bytes=cache.free_bytes(),
    )


def _publish(summary: Summary, rows: dict[str, list[IndexRow]], encoder: CacheEncoder, title: str) -> None:
    cache, prune = encoder.cache, summary.options.prune
    written = [*map(encoder.latent_file, summary.new_clips), *map(encoder.text_file, summary.new_captions)]
    if not all(map(cache.has_tensors, written)):
        fail(f"files just written to {cache.folder} are not there: all processes must share that disk")
    extra_files = {encoder.extra_file(clip): clip for clip in summary.clips if clip.extra_file}
    extras.write_extra_files(extra_files, cache, encoder.latent_file)
    cache.publish(rows, summary.manifest)
    cache.remember(LOOKS, summary.looks)

    used = [*extra_files, *map(encoder.latent_file, summary.aligned_clips())]
    for row in chain(*rows.values()):
        used += [row["latent_file"], truth.truth_file(row["latent_file"]), *row["text_files"]]
    unused = cache.files_other_than(used, "latents", "text", "extra", "truth")
    cache.remove(path for path in unused if path.suffix == ".draft")  # A killed run left them.
    unused = [path for path in unused if path.suffix != ".draft"]
    size = size_text(sum(path.stat().st_size for path in unused))
    if prune:
        cache.remove(unused)
    report.write_report(summary, title, cache)
    if unused:
        fate = "were deleted" if prune else "are kept; preprocess.py --prune deletes them"
        summary.notes.append(f"{len(unused):,} files that no clip uses any more ({size}) {fate}")


def _check_plan(plan: ClipPlan) -> None:
    """A dry run goes on to its report, and the script fails after printing it."""
    if not plan.options.dry_run:
        check_usable(plan.clips, plan.skipped, strict=plan.options.strict)


def check_usable(clips: list[Clip], skipped: list[Skip], *, strict: bool) -> None:
    if not any(clip.sample.split == "train" for clip in clips):
        fail(f"there is no usable clip to train on.\n{_lines(skipped)}".strip())
    if strict and skipped:
        fail(f"--strict allows no clip to be skipped. Mend or remove:\n{_lines(skipped)}")


def _lines(skipped: list[Skip]) -> str:
    lines = [printable(f"{source}: {cause}") for source, cause, _ in skipped[:SKIPS_IN_AN_ERROR]]
    if len(skipped) > len(lines):
        lines.append(f"and {len(skipped) - len(lines):,} more; preprocess.py --dry_run lists them all")
    return "\n".join(lines)
