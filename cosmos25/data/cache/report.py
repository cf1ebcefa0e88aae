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
from cosmos25.data.cache.summary import Summary
from cosmos25.data.clip import Clip
from cosmos25.data.samples import ClipError
from cosmos25.data.threads import map_ahead

CLIPS_SHOWN = 200
ENTRIES_SHOWN = 1000
FRAMES_SHOWN = 4
THUMBNAIL_SIDE = 192


def choose_shown(clips: Sequence[Clip]) -> list[Clip]:
    """All of a small set. Of a large one, a sample from every split and bucket that changes little as the set does."""
    groups = defaultdict(list)
    for position in sorted(range(len(clips)), key=lambda position: clips[position].pixels_key):
        groups[clips[position].sample.split, clips[position].bucket].append(position)
    in_turn = (position for position in chain(*zip_longest(*groups.values())) if position is not None)
    return [clips[position] for position in sorted(islice(in_turn, CLIPS_SHOWN))]


def write_report(summary: Summary, title: str, cache: CacheFolder) -> None:
    def picture(clip: Clip) -> str | None:
        path = cache.folder / _thumbnail_file(clip)
        if not path.exists():
            try:
                save_thumbnail(clip, clip.read(), cache)
            except ClipError:  # The file changed after it was encoded. The page says that it has no picture.
                return None
        return base64.b64encode(path.read_bytes()).decode()

    shown = choose_shown(summary.clips)
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).render(
        title=title,
        summary=summary,
        skipped=[(skip.source, skip.cause) for skip in summary.skipped],
        repeated=summary.repeated(),
        shown=list(map_ahead(picture, shown, summary.options.threads)),
        limit=ENTRIES_SHOWN,
    )
    cache.write(REPORT, page.encode(errors="backslashreplace"))
    cache.remove(cache.files_other_than(map(_thumbnail_file, shown), THUMBNAILS))


def _thumbnail_file(clip: Clip) -> str:
    return f"{THUMBNAILS}/{clip.pixels_key}.jpg"


def save_thumbnail(clip: Clip, pixels: np.ndarray, cache: CacheFolder) -> None:
    """Frames from the first to the last, side by side."""
    count, height, width, _ = pixels.shape
    scale = THUMBNAIL_SIDE / max(height, width)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    picked = np.linspace(0, count - 1, min(count, FRAMES_SHOWN)).round().astype(int)
    strip = np.hstack([np.asarray(Image.fromarray(pixels[index]).resize(size, method)) for index in picked])
    file = io.BytesIO()
    Image.fromarray(strip).save(file, "JPEG", quality=85)
    cache.write(_thumbnail_file(clip), file.getvalue())
