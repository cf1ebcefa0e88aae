"""Run frames through FFmpeg's filters."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import groupby
from typing import Any

import av

from cosmos25.data.frames.frame_picker import Timed


def filter_graph(like: av.VideoFrame, *filters: tuple[str, str]) -> Any:
    """A chain of (name, options) to push frames of this kind into, and to pull the results from."""
    graph = av.filter.Graph()
    picture = f"video_size={like.width}x{like.height}:pix_fmt={like.format.name}"
    tags = f"colorspace={int(like.colorspace)}:range={int(like.color_range)}"
    source = graph.add("buffer", f"{picture}:{tags}:time_base={like.time_base or Fraction(1)}")
    graph.link_nodes(source, *(graph.add(*each) for each in filters), graph.add("buffersink")).configure()
    return graph


def passes(graph: Any, frame: av.VideoFrame) -> bool:
    """Whether a filter that selects frames lets this one through."""
    graph.push(frame)
    try:
        graph.pull()
    except BlockingIOError:
        return False
    return True


def deinterlaced(frames: Iterable[Timed[av.VideoFrame]]) -> Iterator[Timed[av.VideoFrame]]:
    """One whole frame for each pair of fields, at the time of the first."""
    for _, alike in groupby(frames, lambda timed: (timed.frame.width, timed.frame.height, timed.frame.format.name)):
        graph = None
        waiting: deque[Timed[av.VideoFrame]] = deque()
        for timed in alike:
            graph = graph or filter_graph(timed.frame, ("bwdif", "mode=send_frame:deint=interlaced"))
            graph.push(timed.frame)
            waiting.append(timed)
            if len(waiting) > 1:  # The filter gives a frame once it has seen the next.
                yield replace(waiting.popleft(), frame=graph.pull())
        if graph:
            graph.push(None)
            yield replace(waiting.popleft(), frame=graph.pull())
