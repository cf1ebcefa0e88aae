"""Build or update a cache: list the data, plan the clips, encode what is missing, publish the index."""

import logging
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from cosmos25.data.cache import contents
from cosmos25.data.cache.captioning import Captioning
from cosmos25.data.cache.encoding import DecodeLog, Encoder, check_clips, with_vae_that_fits
from cosmos25.data.cache.file_names import FileNames
from cosmos25.data.cache.folder import MODEL_FOLDER, STATIC_KINDS, CacheFolder
from cosmos25.data.cache.hub_push import check_file_count
from cosmos25.data.cache.index import index_names, index_rows
from cosmos25.data.cache.inspection import Inspector
from cosmos25.data.cache.last_run import LastRun, request_key
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.cache.plan import CachePlan, caption_bytes, skip_line
from cosmos25.data.cache.planning import plan_clips, use_placeholder_footage
from cosmos25.data.cache.stored_settings import with_stored_settings
from cosmos25.data.cache.summary import Summary, advice_on_waste, summarize
from cosmos25.data.clip import Clip
from cosmos25.data.keys import content_key, public_name
from cosmos25.data.samples import Listing
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.data.windows import media_of
from cosmos25.errors import InputError
from cosmos25.model.files import fingerprint, is_miniature, locate_model
from cosmos25.model.released_configs import released_size
from cosmos25.ranks import is_main, join_processes, on_all, on_each_machine, on_main, our_part
from cosmos25.storage.outputs import free_bytes, size_text

logger = logging.getLogger(__name__)

UNKNOWN = "unknown"  # the fingerprint of weights that a preview has not seen
SLOW_ENCODING_BYTES = 10**8  # some 15 clips of 49x480x832
Fingerprints = dict[str, str | None]


class CacheBuilder:
    """Call its methods in every process. A `build` does not hash again the files that a `preview` has hashed."""

    def __init__(self, options: CacheOptions) -> None:
        options = on_main(with_stored_settings, options)
        self.options = replace(options, is_miniature=not options.buckets and on_main(_is_for_miniature, options))
        self.cache = CacheFolder(options.output_dir)
        self.device = join_processes().device

    def preview(self, *, download: bool = False, decode: bool = False) -> CachePlan:
        """What `build` would make. It fetches no weights and writes no cache; `check_usable` of the plan may fail.

        Without `download`, footage on the Hub is counted from its metadata. `decode` finds damage in the new clips.
        """
        listing = self._list(self._reader(download))
        model_dir = self._locate_configs_if_allowed(listing.notes)
        plan = self._plan(listing, saves_progress=False)
        captioning = Captioning(plan)
        rows = on_main(captioning.table.current_rows)
        to_caption = captioning.clips_for_model(rows)
        if to_caption:
            on_all(captioning.check_model)
        captioning.apply(rows, len(to_caption))

        last_manifest = self.cache.last_manifest()
        last_fingerprints = last_manifest.fingerprints if last_manifest else {}
        fingerprints = {part: last_fingerprints.get(part) or UNKNOWN for part in self._fingerprinted_parts()}
        self._find_missing(plan, model_dir, fingerprints)
        logs = []
        if decode and listing.is_downloaded:
            logs = on_all(check_clips, plan, _our_clips(plan.new_clips + plan.new_aligned))
        self._apply_decode_logs(plan, logs)
        if model_dir:
            plan.truncated = on_main(contents.truncated_captions, plan, self.cache, model_dir)
            if listing.is_downloaded and not plan.uncaptioned_count() and UNKNOWN not in fingerprints.values():
                plan.manifest = replace(plan.manifest, index=index_names(index_rows(plan.clips, plan.names)))
        return plan

    def build(self, samples_seen: int = 0) -> Summary:
        """Bad input fails before anything is written, and before any weights are fetched.

        `samples_seen` is the number of clips that a run will take, if that is known.
        """
        read = self._reader(download=True)
        last_run = LastRun(self.cache, self._locate(["tokenizer"]))
        request = on_main(lambda: request_key(read(), self.options))
        if summary := on_main(last_run.summary_for, request):
            return summary

        plan = self._plan(self._list(read), saves_progress=is_main())
        self._check(plan)
        captioning = Captioning(plan)
        to_caption = captioning.clips_for_model(on_main(captioning.table.current_rows))
        if to_caption:
            on_all(captioning.load_model, self.device)
        model_dir, fingerprints = self._locate_weights()

        with ExitStack() as stack:
            on_main(lambda: stack.enter_context(self.cache.locked()))
            self._caption(plan, captioning, to_caption)
            self._find_missing(plan, model_dir, fingerprints)
            on_main(_check_before_encoding, plan, samples_seen)
            self._encode(plan, model_dir)
            as_stored = replace(self.options, vae_dtype=plan.options.vae_dtype, vae_tiling=plan.options.vae_tiling)
            if as_stored != self.options:  # The next run will ask for what this one chose.
                request = on_main(lambda: request_key(read(), as_stored))
            return on_main(self._publish, plan, last_run, request)

    def _reader(self, download: bool) -> Callable[[], Listing]:
        """One process on each machine asks the Hub, downloads and unpacks. The others read that commit on disk."""
        on_main(self.cache.check_usable)
        revision = self.options.dataset_revision

        @cache
        def read() -> Listing:
            return read_dataset(replace(self.options, dataset_revision=revision), metadata_only=not download)

        revision = on_each_machine(lambda: read().commit) or revision
        return read

    def _list(self, read: Callable[[], Listing]) -> Listing:
        """Embedded videos are mapped memory, and so cannot be sent: each process lists the data for itself."""
        keys = on_all(lambda: content_key([sample.source for sample in read().samples]))
        if len(set(keys)) > 1:
            raise InputError(
                f"the processes see different files in {self.options.dataset_name}: put it on a disk that all share"
            )
        return read()

    def _plan(self, listing: Listing, saves_progress: bool) -> CachePlan:
        options = self.options
        if listing.is_downloaded:
            inspector = Inspector(self.cache, options.threads, saves_progress)
            files = media_of(listing.samples, options.fps)
            footage = inspector.inspect(
                files, with_shots=options.split_scenes or options.drop_static or options.spreads_windows
            )
        else:
            footage = use_placeholder_footage(listing, options)
        plan = plan_clips(listing, footage, options)
        plan.options = on_main(with_vae_that_fits, plan.options, {clip.bucket for clip in plan.clips}, self.device)
        dtype = None if plan.options.vae_dtype == "fp32" else plan.options.vae_dtype
        plan.manifest = replace(plan.manifest, vae_dtype=dtype, vae_tiling=plan.options.vae_tiling)
        return plan

    def _check(self, plan: CachePlan) -> None:
        plan.check_usable()
        if self.options.push_to_hub:
            latent_files = {clip.pixels_key for clip in plan.clips}
            extra_files = {clip.extra_key for clip in plan.clips if clip.extra_key}
            check_file_count(len(latent_files) + len(extra_files) + len(plan.captions()))

    def _locate(self, parts: list[str]) -> Path:
        return on_each_machine(locate_model, self.options.pretrained_model_name_or_path, self.options.revision, parts)

    def _locate_configs_if_allowed(self, notes: list[str]) -> Path | None:
        """A preview can do without NVIDIA's, which need a login."""
        try:
            return self._locate(["tokenizer"])
        except InputError as error:
            if not released_size(self.options.pretrained_model_name_or_path):
                raise
            notes.append(
                "Without the model's tokenizer, every caption is counted as new and none is measured."
                f" A real run would stop here: {error}"
            )
            return None

    def _fingerprinted_parts(self) -> list[str]:
        return ["vae", "text_encoder"] if self.options.raw_text else ["vae", "text_encoder", "projection"]

    def _locate_weights(self) -> tuple[Path, Fingerprints]:
        parts = ["tokenizer", "vae", "text_encoder"]
        if not self.options.raw_text:
            parts.append("transformer")
        model_dir = self._locate(parts)
        fingerprints = on_main(lambda: {part: fingerprint(model_dir, part) for part in self._fingerprinted_parts()})
        for part, found in fingerprints.items():
            if found is None:
                raise InputError(
                    f"{model_dir} has no safetensors weights for its {part}: pass a whole Cosmos-Predict2.5 pipeline"
                )
        return model_dir, fingerprints

    def _caption(self, plan: CachePlan, captioning: Captioning, clips: list[Clip]) -> None:
        if clips:
            errors = ChainMap(*on_all(captioning.write_captions, our_part(clips)))
            failed = [clip for clip in plan.clips if clip.footage_key in errors]
            plan.skip_clips({clip.pixels_key: errors[clip.footage_key] for clip in failed})
        on_main(captioning.table.merge_pending_rows)
        captioning.apply(on_main(captioning.table.current_rows), len(clips))
        self._check(plan)

    def _find_missing(self, plan: CachePlan, model_dir: Path | None, fingerprints: Mapping[str, str | None]) -> None:
        plan.manifest = replace(plan.manifest, fingerprints={"projection": None, **fingerprints})
        plan.names = FileNames(plan.options, model_dir, plan.manifest.fingerprints)
        plan.caption_bytes = caption_bytes(model_dir, raw=self.options.raw_text)
        # One process looks, so that all agree even while another is already writing.
        latents = on_main(contents.missing_latents, plan, self.cache)
        captions = on_main(contents.missing_captions, plan, self.cache)
        plan.new_clips = _clips_with(latents, plan.clips)
        plan.new_aligned = _clips_with(latents, plan.aligned_clips())
        plan.new_captions = [caption for caption in plan.captions() if caption in captions]

    def _encode(self, plan: CachePlan, model_dir: Path) -> None:
        encoder = Encoder(plan, self.cache, model_dir, self.device)
        needs_truth = on_main(contents.missing_truth, plan, self.cache)
        clips = _our_clips(plan.new_clips + plan.new_aligned + _clips_with(needs_truth, plan.clips))
        self._apply_decode_logs(plan, on_all(encoder.write_clips, clips, needs_truth))
        self._check(plan)
        on_all(encoder.write_captions, our_part(plan.new_captions))
        plan.truncated = on_main(contents.truncated_captions, plan, self.cache, model_dir)

    def _apply_decode_logs(self, plan: CachePlan, logs: list[DecodeLog]) -> None:
        static_kinds = ChainMap(*(log.static_kinds for log in logs))
        self.cache.update_record(STATIC_KINDS, static_kinds)
        plan.static_kinds = self.cache.read_record(STATIC_KINDS)
        plan.skip_clips(ChainMap(*(log.errors for log in logs)))

    def _publish(self, plan: CachePlan, last_run: LastRun, request: str) -> Summary:
        model = Path(self.options.pretrained_model_name_or_path)
        if model.is_dir():
            self.cache.update_record(MODEL_FOLDER, {public_name(str(model)): str(model.resolve())})
        contents.publish(plan, self.cache)
        summary = summarize(plan)
        next_run_may_differ = self.options.prune or any(skip.is_transient for skip in plan.skipped)
        if not next_run_may_differ:
            plan.new_clips = []
            plan.new_aligned = []
            plan.new_captions = []
            last_run.save(request, summarize(plan))
        return summary


def _is_for_miniature(options: CacheOptions) -> bool:
    """It fetches no weights, so a fine-tune of the miniature is known as one only once it is on disk."""
    name = options.pretrained_model_name_or_path
    return not released_size(name) and is_miniature(locate_model(name, options.revision, parts=()))


def _clips_with(pixels_keys: set[str], clips: Iterable[Clip]) -> list[Clip]:
    """One for each key."""
    by_key = {clip.pixels_key: clip for clip in clips if clip.pixels_key in pixels_keys}
    return list(by_key.values())


def _our_clips(clips: Iterable[Clip]) -> list[Clip]:
    """This process's share of each bucket. Clips with the same pixels count once."""
    by_bucket = defaultdict(list)
    for clip in {clip.pixels_key: clip for clip in clips}.values():
        by_bucket[clip.bucket].append(clip)
    return [clip for bucket in sorted(by_bucket) for clip in our_part(by_bucket[bucket])]


def _check_before_encoding(plan: CachePlan, samples_seen: int) -> None:
    """The summary comes only after hours."""
    if advice := advice_on_waste(plan, samples_seen):
        logger.warning(advice)
    needed = plan.new_bytes()
    free = free_bytes(plan.options.output_dir)
    if plan.skipped and needed > SLOW_ENCODING_BYTES:
        first = skip_line(plan.skipped[0])
        logger.warning(f"Skipping {len(plan.skipped)}, to be listed at the end. The first is {first}")
    if needed > free:
        raise InputError(
            f"the cache needs {size_text(needed)} of disk, and only {size_text(free)} is free: make room, pass another"
            " --output_dir, or take fewer clips with --max_samples"
        )
