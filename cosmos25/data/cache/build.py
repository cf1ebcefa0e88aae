"""Build or update a cache: list the data, plan the clips, encode what is missing, publish the index."""

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from cosmos25.data.cache import extras, last_run, report, truth
from cosmos25.data.cache.captioning import TABLE, Captioning
from cosmos25.data.cache.encoding import CacheEncoder
from cosmos25.data.cache.folder import LOOKS, REPORT, CacheFolder, index_file
from cosmos25.data.cache.hub_push import check_file_count
from cosmos25.data.cache.last_run import Outcome
from cosmos25.data.cache.plan import CacheOptions, ClipPlan, options_from_flags, plan_clips
from cosmos25.data.cache.summary import Summary, advice_on_waste, bytes_needed, caption_bytes, printable
from cosmos25.data.clip import Bucket, Clip
from cosmos25.data.keys import content_key, public_name
from cosmos25.data.samples import DatasetOptions, Listing, Skip
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.errors import InputError
from cosmos25.model.clip_shape import check_clip_shape
from cosmos25.model.files import fingerprint, locate_model
from cosmos25.model.released_configs import released_size
from cosmos25.ranks import is_main, join_processes, on_all, on_each_machine, on_main
from cosmos25.storage.outputs import free_bytes, size_text

logger = logging.getLogger(__name__)

SKIPS_IN_AN_ERROR = 20
UNKNOWN = "unknown"


def cache_for_training(dataset_name: str, output_dir: Path, **flags: Any) -> Path:
    """See `_training_options` for the flags. Call it in every process; each returns when the cache is complete."""
    encode_for_training(dataset_name, output_dir, **flags)
    return output_dir


def encode_for_training(dataset_name: str, output_dir: Path, samples_seen: int = 0, **flags: Any) -> Outcome:
    """`samples_seen` is what the run will take, if that is known."""
    outcome = update_cache(*_training_options(dataset_name=dataset_name, output_dir=output_dir, **flags), samples_seen)
    if is_main():
        level = logging.WARNING if outcome.needs_attention else logging.INFO
        logger.log(level, "%s\nSee what the model will see in %s", outcome.text, output_dir / REPORT)
    return outcome


def plan_for_training(
    dataset_name: str, output_dir: Path, *, decode: bool = True, fetch: bool = False, **flags: Any
) -> Summary:
    """What `cache_for_training` would make, with no weights and no writes. It fails where that would."""
    dataset, options = _training_options(dataset_name=dataset_name, output_dir=output_dir, dry_run=True, **flags)
    summary = build_cache(dataset, options, decode=decode, fetch=fetch)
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


def update_cache(dataset: DatasetOptions, options: CacheOptions, samples_seen: int = 0) -> Outcome:
    """As `build_cache`, but it plans nothing if the data, the model and the cache are as the last run left them."""
    cache, read = _begin(dataset, options, fetch=True)
    model_dir = _locate(options, ["tokenizer"])
    asked = dataset, options, cache.folder / TABLE
    request = on_main(lambda: last_run.request_key(read(), *asked))
    if outcome := on_main(last_run.recall, cache, request, model_dir):
        return outcome
    summary = _build(cache, read, dataset, options, samples_seen=samples_seen)
    outcome = Outcome(str(summary), summary.alarm(), summary.needs_attention())
    may_go_otherwise = options.prune or any("cannot be read" in skip.cause for skip in summary.skipped)
    if is_main() and not may_go_otherwise:
        next_time = replace(summary, new_clips=[], new_videos=[], new_captions=[])
        last_run.remember(cache, request, model_dir, outcome._replace(text=str(next_time)))
    return outcome


def build_cache(dataset: DatasetOptions, options: CacheOptions, *, decode: bool = True, fetch: bool = False) -> Summary:
    """Call it in every process. Bad input fails before anything is written, and before any weights are fetched.

    A dry run decodes the new clips, to find damage, unless `decode` is off. It downloads footage only with `fetch`.
    """
    return _build(*_begin(dataset, options, fetch or not options.dry_run), dataset, options, decode=decode)


def _begin(dataset: DatasetOptions, options: CacheOptions, fetch: bool) -> tuple[CacheFolder, Callable[[], Listing]]:
    """One process on each machine asks the Hub, downloads and unpacks. The others can then read that commit on disk."""
    if not options.buckets:
        raise InputError("--buckets names no shape: pass FRAMESxHEIGHTxWIDTH, such as 93x480x832")
    for bucket in options.buckets:
        check_clip_shape(**bucket._asdict())
    join_processes()
    cache = CacheFolder(options.output_dir, dry_run=options.dry_run)
    on_main(cache.check_usable)
    revision = dataset.dataset_revision
    read = functools.cache(lambda: read_dataset(replace(dataset, dataset_revision=revision), metadata_only=not fetch))
    revision = on_each_machine(lambda: read().commit) or revision
    return cache, read


def _build(
    cache: CacheFolder,
    read: Callable[[], Listing],
    dataset: DatasetOptions,
    options: CacheOptions,
    decode: bool = True,
    samples_seen: int = 0,
) -> Summary:
    # Embedded videos are mapped memory, and so cannot be sent: each process lists them, and the sources are compared.
    if len(set(on_all(lambda: content_key([sample.source for sample in read().samples])))) > 1:
        raise InputError(
            f"the processes see different files in {dataset.dataset_name}: put it on a disk that all share"
        )
    listing = read()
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
        summary = _encode(plan, encoder, decode and listing.is_here, samples_seen)
        if not options.dry_run:
            summary.train_index = on_main(_publish, summary, encoder, Path(dataset.dataset_name).absolute().name)
        elif listing.is_here and model_dir and not summary.uncaptioned_count() and UNKNOWN not in fingerprints.values():
            summary.train_index = index_file("train", encoder.index_rows(plan.clips).get("train", []))
    return summary


def _locate(options: CacheOptions, parts: list[str]) -> Path:
    return on_each_machine(locate_model, options.pretrained_model_name_or_path, options.revision, parts)


def _locate_configs(options: CacheOptions, notes: list[str]) -> Path | None:
    """The model's folder, without weights. A dry run can do without NVIDIA's, which needs a login."""
    try:
        return _locate(options, ["tokenizer"])
    except InputError as refusal:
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
        raise InputError(
            f"{model_dir} has no safetensors weights for its {absent[0]}: pass a whole Cosmos-Predict2.5 pipeline"
        )
    return model_dir, {"projection": None} | found


def _encode(plan: ClipPlan, encoder: CacheEncoder, decode: bool, samples_seen: int) -> Summary:
    cache = encoder.cache
    text_bytes = caption_bytes(encoder.model_dir, raw=plan.options.raw_text)
    new_clips = encoder.missing(plan.clips, encoder.latent_file, "latents")
    new_videos = encoder.missing(plan.aligned_clips(), encoder.latent_file, "latents")
    new_captions = encoder.missing(plan.captions(), encoder.text_file, "text")
    if is_main() and (advice := advice_on_waste(plan, len(new_clips), samples_seen)):
        logger.warning(advice)
    if is_main() and not cache.dry_run:  # The summary comes only after hours of encoding.
        needed, skipped = bytes_needed(new_clips, len(new_captions), text_bytes), plan.skipped
        if skipped and needed:
            logger.warning(f"Skipping {len(skipped)}, to be listed at the end. The first is {_lines(skipped[:1])}")
        if needed > (free := free_bytes(cache.folder)):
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
        new_videos=new_videos,
        new_captions=new_captions,
        truncated=on_main(encoder.truncated, captions),
        looks=encoder.looks,
        text_bytes=text_bytes,
        free_bytes=free_bytes(cache.folder),
    )


def _publish(summary: Summary, encoder: CacheEncoder, title: str) -> str:
    """Returns the index's file for the train split."""
    cache, prune = encoder.cache, summary.options.prune
    written = [*map(encoder.latent_file, summary.new_clips), *map(encoder.text_file, summary.new_captions)]
    if not all(map(cache.has_tensors, written)):
        raise InputError(f"files just written to {cache.folder} are not there: all processes must share that disk")
    extra_files = {encoder.extra_file(clip): clip for clip in summary.clips if clip.extra_file}
    extras.write_extra_files(extra_files, cache, encoder.latent_file)
    rows = encoder.index_rows(summary.clips)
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
    return cache.manifest()["index"]["train"]


def _check_plan(plan: ClipPlan) -> None:
    """A dry run continues to its report, and the script fails after printing it."""
    if not plan.options.dry_run:
        check_usable(plan.clips, plan.skipped, strict=plan.options.strict)
        if plan.options.push_to_hub:
            files = {name for clip in plan.clips for name in (clip.pixels_key, clip.extra_file) if name}
            check_file_count(len(files) + len(plan.captions()))


def check_usable(clips: list[Clip], skipped: list[Skip], *, strict: bool) -> None:
    if not any(clip.sample.split == "train" for clip in clips):
        raise InputError(f"there is no usable clip to train on.\n{_lines(skipped)}".strip())
    if strict and skipped:
        raise InputError(f"--strict allows no clip to be skipped. Mend or remove:\n{_lines(skipped)}")


def _lines(skipped: list[Skip]) -> str:
    lines = [printable(f"{source}: {cause}") for source, cause, _ in skipped[:SKIPS_IN_AN_ERROR]]
    if len(skipped) > len(lines):
        lines.append(f"and {len(skipped) - len(lines):,} more; preprocess.py --dry_run lists them all")
    return "\n".join(lines)
