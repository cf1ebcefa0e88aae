"""Build or update a cache: list the data, plan the clips, encode what is missing, publish the index."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

from cosmos25.data.cache import extras, report, truth
from cosmos25.data.cache.encoding import Filler
from cosmos25.data.cache.folder import LOOKS, REPORT, CacheFolder, index_file
from cosmos25.data.cache.plan import CacheOptions, FileNames, Plan, make_plan, options_from_flags
from cosmos25.data.cache.summary import Summary, bytes_needed, caption_bytes, printable, seconds_covered, size_text
from cosmos25.data.captioning.writing import Captioning
from cosmos25.data.clips.buckets import Bucket
from cosmos25.data.clips.clip import Clip
from cosmos25.data.keys import public_name
from cosmos25.data.samples import DatasetOptions, Listing, Skip
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.data.threads import default_threads
from cosmos25.errors import fail
from cosmos25.model.clip_shape import check_clip_shape
from cosmos25.model.files import fingerprint, locate_model
from cosmos25.model.released_configs import released_size
from cosmos25.ranks import is_main, join_processes, on_all, on_main

logger = logging.getLogger(__name__)

SKIPS_IN_AN_ERROR = 20
UNKNOWN = "unknown"


def cache_for_training(
    dataset_name: str,
    output_dir: Path,
    *,
    model: str,
    revision: str | None,
    height: int,
    width: int,
    num_frames: int,
    **flags: Any,
) -> Path:
    """`flags` are those of `data.flags`. Call it in every process; each returns when the cache is complete."""
    bucket = Bucket(num_frames, height, width)
    summary = build_cache(*_options(dataset_name, output_dir, model, revision, bucket, flags))
    if join_processes().is_main_process:
        level = logging.WARNING if summary.needs_attention() else logging.INFO
        logger.log(level, "%s\nSee what the model will see in %s", summary, output_dir / REPORT)
    return output_dir


def plan_for_training(
    dataset_name: str,
    output_dir: Path,
    *,
    model: str,
    revision: str | None,
    height: int,
    width: int,
    num_frames: int,
    decode: bool = True,
    **flags: Any,
) -> Summary:
    """What `cache_for_training` would make, with no weights and no writes. It fails where that would."""
    bucket = Bucket(num_frames, height, width)
    dataset, options = _options(dataset_name, output_dir, model, revision, bucket, flags | {"dry_run": True})
    summary = build_cache(dataset, options, decode=decode)
    check_usable(summary.clips, summary.skipped, strict=options.strict)
    return summary


def _options(
    dataset_name: str, output_dir: Path, model: str, revision: str | None, bucket: Bucket, flags: dict[str, Any]
) -> tuple[DatasetOptions, CacheOptions]:
    if "max_windows" in flags and flags["max_windows"] is None:
        flags = flags | {"max_windows": 0}  # As in CacheOptions, it takes all.
    if unknown := flags.keys() - {field.name for field in (*fields(DatasetOptions), *fields(CacheOptions))}:
        raise TypeError(f"{min(unknown)} is no flag of preprocess.py")
    places = {"dataset_name": dataset_name, "output_dir": output_dir, "pretrained_model_name_or_path": model}
    return options_from_flags(flags | places | {"revision": revision, "buckets": [bucket]})


def build_cache(dataset: DatasetOptions, options: CacheOptions, *, decode: bool = True) -> Summary:
    """Call it in every process. Bad input fails before anything is written, and before any weights are fetched.

    A dry run decodes the new clips, to find damage, unless `decode` is off.
    """
    if not options.buckets:
        fail("--buckets names no shape: pass FRAMESxHEIGHTxWIDTH, such as 93x480x832")
    for bucket in options.buckets:
        check_clip_shape(bucket.height, bucket.width, bucket.num_frames)
    join_processes()
    run = _Run(options)
    on_main(run.cache.check_usable)
    listing = run.list_data(dataset)
    with ExitStack() as held:
        return run.build(listing, dataset, held, decode=decode)


class _Run:
    def __init__(self, options: CacheOptions) -> None:
        self.options = options
        self.cache = CacheFolder(options.output_dir)
        self.threads = default_threads() if options.num_workers is None else options.num_workers

    def list_data(self, dataset: DatasetOptions) -> Listing:
        # Every process reads for itself, as embedded videos are mapped memory; only the sources are compared.
        listings: list[Listing] = []

        def read() -> list[str]:
            listings.append(read_dataset(dataset))
            return [sample.source for sample in listings[0].samples]

        first, *others = on_all(read)
        if any(other != first for other in others):
            fail(f"the processes see different files in {dataset.dataset_name}: put it on a disk that all share")
        return listings[0]

    def locate(self, parts: Sequence[str]) -> Path:
        name, revision = self.options.pretrained_model_name_or_path, self.options.revision
        return on_all(lambda: locate_model(name, revision, parts))[join_processes().process_index]

    def configs(self, notes: list[str]) -> Path | None:
        """The model's folder, without weights. A dry run can do without NVIDIA's, which needs a login."""
        try:
            return self.locate(["tokenizer"])
        except SystemExit as refusal:
            if not (self.options.dry_run and released_size(self.options.pretrained_model_name_or_path)):
                raise
            notes.append(
                "Without the model's tokenizer, every caption is counted as new and none is measured."
                f" A real run would stop here with this {refusal}"
            )
            return None

    def build(self, listing: Listing, dataset: DatasetOptions, held: ExitStack, *, decode: bool) -> Summary:
        options, cache = self.options, self.cache
        configs = self.configs(listing.notes)
        plan = make_plan(listing, dataset, options, cache, self.threads)
        self.check(plan.clips, plan.skipped)
        captioning = self.load_captioner(dataset.caption_model, plan)
        model_dir, fingerprints = (configs, self.last_fingerprints()) if options.dry_run else self.weights()
        names = FileNames(fingerprints, model_dir, options)
        if not options.dry_run:  # Nothing has been written up to here.
            on_main(lambda: held.enter_context(cache.locked()))
        if captioning:
            self.caption(captioning, plan, listing.notes)

        filler = Filler(cache, names, model_dir, options, self.threads)
        text_bytes = caption_bytes(model_dir, raw=options.raw_text)
        new_clips = filler.missing({names.latent_file(clip): clip for clip in plan.clips}, "latents")
        new_captions = filler.missing({names.text_file(caption): caption for caption in _captions(plan.clips)}, "text")
        if is_main() and not options.dry_run:
            self.warn_early(plan.skipped, bytes_needed(new_clips, len(new_captions), text_bytes))
        failures = filler.encode_clips(new_clips, plan.clips) if decode else {}
        plan.skip(failures)
        self.check(plan.clips, plan.skipped)
        captions = _captions(plan.clips)
        new_captions = [caption for caption in new_captions if caption in captions]
        filler.encode_captions(new_captions)

        rows = defaultdict(list)
        is_captioned = all(clip.sample.captions for clip in plan.clips)
        for clip in plan.clips if is_captioned else []:
            rows[clip.sample.split].append(names.index_row(clip))
        is_named = is_captioned and model_dir is not None and UNKNOWN not in fingerprints.values()
        summary = Summary(
            layout=listing.layout,
            notes=listing.notes,
            clips=plan.clips,
            skipped=plan.skipped,
            empty={"", (dataset.trigger_word or "").strip()},
            truncated=on_main(lambda: filler.truncated(list(captions))),
            new_clips=[clip for clip in new_clips if clip.pixels_key not in failures],
            new_captions=new_captions,
            text_bytes=text_bytes,
            free_bytes=cache.free_bytes(),
            dry_run=options.dry_run,
            manifest=self.describe(plan, fingerprints),
            train_index=index_file("train", rows.get("train", [])) if is_named else None,
            footage_seconds=plan.seconds,
            footage_advice=self.footage_advice(plan),
            dropped=plan.dropped,
            looks=filler.looks,
        )
        if not options.dry_run:
            on_main(lambda: extras.write_extra_files(plan.clips, listing.per_frame_extras, cache))
            on_main(lambda: self.publish(summary, rows, names, Path(dataset.dataset_name).absolute().name))
        return summary

    def load_captioner(self, name: str | None, plan: Plan) -> Captioning | None:
        if not name:
            return None
        options = self.options
        pipeline = options.pretrained_model_name_or_path
        captioning = Captioning(name, options.caption_prompt, pipeline, options.output_dir)
        captioning.load(plan.clips, options.revision, dry_run=options.dry_run)
        return captioning

    def caption(self, captioning: Captioning, plan: Plan, notes: list[str]) -> None:
        if any(not clip.sample.captions for clip in plan.clips):
            plan.description["caption_model"] = captioning.name
        if not self.options.dry_run:
            causes = captioning.write(self.threads)
            plan.skip({clip.pixels_key: causes[clip.content] for clip in plan.clips if clip.content in causes})
            self.check(plan.clips, plan.skipped)
        plan.clips = captioning.captioned(plan.clips, plan.description.get("trigger_word", ""), notes)

    def check(self, clips: list[Clip], skipped: list[Skip]) -> None:
        """A dry run goes on to its report, and the script fails after printing it."""
        if not self.options.dry_run:
            check_usable(clips, skipped, strict=self.options.strict)

    def parts(self) -> list[str]:
        return ["vae", "text_encoder"] + ([] if self.options.raw_text else ["projection"])

    def last_fingerprints(self) -> dict[str, str | None]:
        """A dry run touches no weights: it takes them to be those that the cache was last made with."""
        last = self.cache.manifest().get("fingerprints", {})
        return {part: last.get(part) or UNKNOWN for part in self.parts()}

    def weights(self) -> tuple[Path, dict[str, str | None]]:
        raw, parts = self.options.raw_text, self.parts()
        model_dir = self.locate(["tokenizer", "vae", "text_encoder"] + ([] if raw else ["transformer"]))
        found = on_main(lambda: {part: fingerprint(model_dir, part) for part in parts})
        if absent := [part for part, value in found.items() if value is None]:
            fail(f"{model_dir} has no safetensors weights for its {absent[0]}: pass a whole Cosmos-Predict2.5 pipeline")
        return model_dir, {"projection": None} | found

    def warn_early(self, skipped: list[Skip], needed: int) -> None:
        """The summary comes only after hours of encoding."""
        if skipped and needed:
            logger.warning("Skipping %d, to be listed at the end. The first is %s", len(skipped), _lines(skipped[:1]))
        if needed > (free := self.cache.free_bytes()):
            logger.warning("This needs %s of disk, and only %s is free.", size_text(needed), size_text(free))

    def footage_advice(self, plan: Plan) -> str:
        advice = ""
        if self.options.max_windows and seconds_covered(plan.clips) <= plan.seconds / 2:
            advice += "; --max_windows 0 takes all that fits"
        has_windows = len({id(clip.views) for clip in plan.clips}) < len(plan.clips)
        if (advice or has_windows) and not self.options.split_scenes and "actions" not in plan.description:
            advice += "; --split_scenes keeps each clip inside one shot"
        return advice

    def describe(self, plan: Plan, fingerprints: dict[str, str | None]) -> dict[str, Any]:
        return {
            "model": public_name(self.options.pretrained_model_name_or_path),
            **plan.description,
            "text_features": "raw" if self.options.raw_text else "projected",
            "fingerprints": fingerprints,
        }

    def publish(self, summary: Summary, rows: dict[str, list[dict[str, Any]]], names: FileNames, title: str) -> None:
        options, cache = self.options, self.cache
        written = [*map(names.latent_file, summary.new_clips), *map(names.text_file, summary.new_captions)]
        if not all(map(cache.has_tensors, written)):
            fail(f"files just written to {cache.folder} are not there: all processes must share that disk")
        cache.publish(rows, summary.manifest)
        cache.write(LOOKS, json.dumps(summary.looks).encode())

        used = []
        for row in chain(*rows.values()):
            used += [row["latent_file"], truth.truth_file(row["latent_file"]), *row["text_files"]]
            used += [row["extra_file"]] if "extra_file" in row else []
        unused = cache.files_other_than(used, "latents", "text", "extra", "truth")
        cache.remove(path for path in unused if path.suffix == ".draft")  # A killed run left them.
        unused = [path for path in unused if path.suffix != ".draft"]
        size = size_text(sum(path.stat().st_size for path in unused))
        if options.prune:
            cache.remove(unused)
        report.write_report(summary, title, cache, self.threads)
        if unused:
            fate = "were deleted" if options.prune else "are kept; preprocess.py --prune deletes them"
            summary.notes.append(f"{len(unused):,} files that no clip uses any more ({size}) {fate}")


def check_usable(clips: list[Clip], skipped: list[Skip], *, strict: bool) -> None:
    if not any(clip.sample.split == "train" for clip in clips):
        fail(f"there is no usable clip to train on.\n{_lines(skipped)}".strip())
    if strict and skipped:
        fail(f"--strict allows no clip to be skipped. Mend or remove:\n{_lines(skipped)}")


def _captions(clips: list[Clip]) -> dict[str, None]:
    return dict.fromkeys(caption for clip in clips for caption in clip.sample.captions)


def _lines(skipped: list[Skip]) -> str:
    lines = [printable(f"{source}: {cause}") for source, cause, _ in skipped[:SKIPS_IN_AN_ERROR]]
    if len(skipped) > len(lines):
        lines.append(f"and {len(skipped) - len(lines):,} more; preprocess.py --dry_run lists them all")
    return "\n".join(lines)
