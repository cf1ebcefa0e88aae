"""Compare a plan with a cache's folder: find what is missing and, once that is encoded, publish the index."""

from dataclasses import replace
from pathlib import Path

from cosmos25.data.cache.checking import damage_of
from cosmos25.data.cache.extras import write_extra_files
from cosmos25.data.cache.folder import CARD, TRUNCATIONS, CacheFolder, card_for
from cosmos25.data.cache.ground_truth import choose_truth, read_lossless_video, truth_file
from cosmos25.data.cache.index import index_files, index_names, index_rows
from cosmos25.data.cache.plan import CachePlan
from cosmos25.data.cache.report import write_report
from cosmos25.data.cache_marks import MANIFEST
from cosmos25.errors import InputError
from cosmos25.model import encoders
from cosmos25.storage.outputs import size_text


def missing_latents(plan: CachePlan, cache: CacheFolder) -> set[str]:
    """By pixels_key."""
    keys = {plan.names.latent_file(clip): clip.pixels_key for clip in plan.clips + plan.aligned_clips()}
    return _missing_tensors(cache, keys, "latents")


def missing_captions(plan: CachePlan, cache: CacheFolder) -> set[str]:
    captions = {plan.names.text_file(caption): caption for caption in plan.captions()}
    return _missing_tensors(cache, captions, "text")


def missing_truth(plan: CachePlan, cache: CacheFolder) -> set[str]:
    """By pixels_key."""
    clips = {truth_file(plan.names.latent_file(clip)): clip for clip in choose_truth(plan.clips)}

    def is_valid(name: str) -> bool:
        return read_lossless_video(cache.path / name, clips[name].bucket.num_frames) is not None

    return {clips[name].pixels_key for name in cache.missing_files(clips, is_valid)}


def truncated_captions(plan: CachePlan, cache: CacheFolder, model_dir: Path) -> set[str]:
    """They are remembered, as counting tokens would be most of a run that encodes nothing."""
    files = {caption: plan.names.text_file(caption) for caption in plan.captions()}
    known = cache.read_record(TRUNCATIONS)
    unknown = [caption for caption, file in files.items() if file not in known]
    truncated = encoders.truncated_prompts(model_dir, unknown) if unknown else set()
    cache.update_record(TRUNCATIONS, {files[caption]: caption in truncated for caption in unknown})
    return truncated | {caption for caption, file in files.items() if known.get(file)}


def publish(plan: CachePlan, cache: CacheFolder) -> None:
    """Write the index, then the manifest that points to it. Until then, readers see the previous run."""
    names = plan.names
    for name in [*map(names.latent_file, plan.new_clips), *map(names.text_file, plan.new_captions)]:
        if damage_of(cache.path / name, None, read_all=False):
            raise InputError(f"files just written to {cache.path} are not there: all processes must share that disk")
    extra_files = {names.extra_file(clip): clip for clip in plan.clips if clip.extra_key}
    write_extra_files(extra_files, cache, names)

    rows = index_rows(plan.clips, names)
    index = index_names(rows)
    plan.manifest = replace(plan.manifest, index=index)
    files = index_files(rows, index)
    files[CARD] = card_for(index, cache.card())
    files[MANIFEST] = plan.manifest.to_json()
    for name, data in files.items():
        cache.write(name, data, durable=True)
    plan.is_built = True
    write_report(plan, cache)

    cache.remove(cache.files_other_than(index.values(), "index"))
    used = [*extra_files, *map(names.latent_file, plan.aligned_clips())]
    for split_rows in rows.values():
        for row in split_rows:
            used += [row["latent_file"], truth_file(row["latent_file"]), *row["text_files"]]
    _clean_up(plan, cache, used)


def _missing_tensors(cache: CacheFolder, by_file: dict[str, str], tensor: str) -> set[str]:
    def is_valid(name: str) -> bool:
        return damage_of(cache.path / name, tensor, read_all=True) is None

    return {by_file[name] for name in cache.missing_files(by_file, is_valid)}


def _clean_up(plan: CachePlan, cache: CacheFolder, used: list[str]) -> None:
    others = cache.files_other_than(used, "latents", "text", "extra", "truth")
    cache.remove(path for path in others if path.suffix == ".draft")  # A killed run left them.
    unused = [path for path in others if path.suffix != ".draft"]
    if not unused:
        return
    size = size_text(sum(path.stat().st_size for path in unused))
    subject = f"{len(unused):,} files that no clip uses any more ({size})"
    if plan.options.prune:
        cache.remove(unused)
        plan.notes.append(f"{subject} were deleted")
    else:
        plan.notes.append(f"{subject} are kept; preprocess.py --prune deletes them")
