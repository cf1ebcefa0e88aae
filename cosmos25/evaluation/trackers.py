"""Send a run's numbers and videos to wandb and TensorBoard. A tracker that fails is dropped, and training continues."""

import importlib.util
import io
import json
import logging
import os
import secrets
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import av
from accelerate.tracking import TensorBoardTracker, WandBTracker

from cosmos25.errors import InputError
from cosmos25.records.history import Metrics, Video
from cosmos25.records.public import UPLOADS, tracked_settings
from cosmos25.records.run_info import RunInfo, Settings

logger = logging.getLogger(__name__)
GIF_SIDE = 640
# By itself wandb sends the command line, the log, the paths, the host's name, the git remote and the packages.
WANDB_PRIVACY = {
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "save_code": False,
    "host": "",
}


class Wandb(WandBTracker):
    def __init__(self, args: Namespace, first_step: int, flags: Settings) -> None:
        import wandb

        id_file = args.output_dir / "wandb_run_id"
        run_id = id_file.read_text().strip() if first_step and id_file.exists() else os.getenv("WANDB_RUN_ID")
        super().__init__(
            os.getenv("WANDB_PROJECT", "cosmos25"),
            name=os.getenv("WANDB_NAME", args.output_dir.resolve().name),
            dir=os.getenv("WANDB_DIR", args.output_dir),
            id=run_id or secrets.token_hex(6),
            resume=None if os.getenv("WANDB_MODE") == "offline" else "allow",  # offline, `wandb sync` joins by id
            # By default it waits for ever for a server that is down, and the run would never be published.
            settings=wandb.Settings(finish_timeout=float(os.getenv("WANDB_FINISH_TIMEOUT", "600")), **WANDB_PRIVACY),
        )
        self.start()
        id_file.write_text(self.run.id)
        self.run.config.update(flags, allow_val_change=True)
        # wandb's own step may never go back, and a resumed run repeats the steps since its checkpoint.
        self.run.define_metric("*", step_metric="step")

    def log_metrics(self, line: Metrics) -> None:
        self.log(line)

    def log_videos(self, step: int, videos: list[Video]) -> None:
        import wandb

        media = {f"validation/{v.number}": wandb.Video(str(v.path), caption=v.prompt, format="mp4") for v in videos}
        self.run.log({"step": step} | media)

    def close(self, has_failed: bool) -> None:
        self.run.finish(exit_code=int(has_failed))


class TensorBoard(TensorBoardTracker):
    def __init__(self, args: Namespace, first_step: int, flags: Settings) -> None:
        # Purging hides what an earlier attempt logged after its last checkpoint.
        super().__init__("tensorboard", args.output_dir, purge_step=first_step + 1 if first_step else 0)
        self.start()
        self.log({"flags": _as_code(json.dumps(flags, indent=2))}, first_step)

    def log_metrics(self, line: Metrics) -> None:
        self.log({key: value for key, value in line.items() if key != "step"}, line["step"])

    def log_videos(self, step: int, videos: list[Video]) -> None:
        """As GIFs, the only moving pictures that TensorBoard shows. Its own `add_video` would need moviepy."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        for video in videos:
            with av.open(video.path.resolve()) as container:
                # Without a range, PyAV below 17 takes BT.709 for BT.601.
                frames = [frame.to_image(dst_color_range="JPEG") for frame in container.decode(video=0)]
            for frame in frames:
                frame.thumbnail((GIF_SIDE, GIF_SIDE))
            frames[0].save(gif := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:], duration=60, loop=0)
            width, height = frames[0].size
            image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif.getvalue())
            summary = Summary(value=[Summary.Value(tag=f"validation/{video.number}", image=image)])
            self.writer._get_file_writer().add_summary(summary, step)
            self.writer.add_text(f"validation_prompt/{video.number}", _as_code(video.prompt), step)

    def close(self, has_failed: bool) -> None:
        self.finish()


def _as_code(text: str) -> str:
    """TensorBoard reads text as Markdown."""
    return "\n".join(f"    {line}" for line in text.splitlines())


KINDS: dict[str, type[Wandb] | type[TensorBoard]] = {"wandb": Wandb, "tensorboard": TensorBoard}


def tracker_names(report_to: str) -> list[str]:
    names = dict.fromkeys(report_to.lower().replace(",", " ").split())
    if list(names) == ["none"]:
        return []
    if list(names) == ["all"]:
        return list(KINDS)
    for name in names:
        if name not in KINDS:
            raise InputError(f"unknown --report_to {name}: pass wandb, tensorboard, both with a comma between, or none")
        if importlib.util.find_spec(name) is None:
            raise InputError(f"--report_to {name} needs its package: run `pip install {name}`")
    return list(names)


class Trackers:
    def __init__(self, args: Namespace, first_step: int, run_info: RunInfo) -> None:
        self.working: dict[str, Wandb | TensorBoard] = {}
        for name in tracker_names(args.report_to):
            with self._dropped_on_failure(name):
                logger.info(f"{name} will get {UPLOADS[name]}")
                self.working[name] = KINDS[name](args, first_step, tracked_settings(run_info))

    def log_metrics(self, line: Metrics) -> None:
        self._for_each(lambda tracker: tracker.log_metrics(line))

    def log_videos(self, step: int, videos: list[Video]) -> None:
        self._for_each(lambda tracker: tracker.log_videos(step, videos))

    def finish(self, has_failed: bool) -> None:
        self._for_each(lambda tracker: tracker.close(has_failed))

    def _for_each(self, send: Callable[[Wandb | TensorBoard], None]) -> None:
        for name, tracker in list(self.working.items()):
            with self._dropped_on_failure(name):
                send(tracker)

    @contextmanager
    def _dropped_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - whatever a tracker raises, it is not worth a run
            self.working.pop(name, None)
            logger.warning(f"{name} failed, so training continues without it; metrics.jsonl has it all ({error!r})")
