"""One static page that shows what the model will see, beside each caption."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from cosmos25.data.cache.folder import REPORT, THUMBNAILS, CacheFolder
from cosmos25.data.cache.plan import CachePlan
from cosmos25.data.cache.summary import PlanDescription
from cosmos25.data.clip import Clip
from cosmos25.data.frames.video import evenly_spaced
from cosmos25.data.samples import ClipError
from cosmos25.data.threads import map_ahead

TEMPLATE = Path(__file__).with_name("report.html.jinja")
CLIPS_SHOWN = 200
ENTRIES_SHOWN = 1000
FRAMES_SHOWN = 4
THUMBNAIL_SIDE = 192


def choose_shown(clips: Sequence[Clip]) -> list[Clip]:
    """All of a small set. Of a large one, a sample from every split and bucket that changes little as the set does."""
    groups = defaultdict(list)
    for clip in sorted(clips, key=lambda clip: clip.pixels_key):
        groups[clip.sample.split, clip.bucket].append(clip)
    interleaved = filter(None, chain.from_iterable(zip_longest(*groups.values())))
    chosen = set(islice(interleaved, CLIPS_SHOWN))
    return [clip for clip in clips if clip in chosen]


def write_report(plan: CachePlan, cache: CacheFolder) -> None:
    def thumbnail(clip: Clip) -> str | None:
        path = cache.path / _thumbnail_file(clip)
        if not path.exists():
            try:
                save_thumbnail(clip, clip.read(), cache)
            except ClipError:  # The file changed after it was encoded. The page says that it has no picture.
                return None
        return base64.b64encode(path.read_bytes()).decode()

    shown = choose_shown(plan.clips)
    source = TEMPLATE.read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = template.render(
        title=Path(plan.options.dataset_name).absolute().name,
        plan=plan,
        about=PlanDescription(plan),
        skipped=[(skip.source, skip.cause) for skip in plan.skipped],
        shown=list(map_ahead(thumbnail, shown, plan.options.threads)),
        limit=ENTRIES_SHOWN,
    )
    cache.write(REPORT, page.encode(errors="backslashreplace"))
    cache.remove(cache.files_other_than(map(_thumbnail_file, shown), THUMBNAILS))


def save_thumbnail(clip: Clip, pixels: np.ndarray, cache: CacheFolder) -> None:
    """Frames from the first to the last, side by side."""
    count, height, width, _ = pixels.shape
    scale = THUMBNAIL_SIDE / max(height, width)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    frames = pixels[evenly_spaced(count, min(count, FRAMES_SHOWN))]
    images = [Image.fromarray(frame).resize(size, method) for frame in frames]
    strip = np.hstack([np.asarray(image) for image in images])
    file = io.BytesIO()
    Image.fromarray(strip).save(file, "JPEG", quality=85)
    cache.write(_thumbnail_file(clip), file.getvalue())


def _thumbnail_file(clip: Clip) -> str:
    return f"{THUMBNAILS}/{clip.pixels_key}.jpg"
