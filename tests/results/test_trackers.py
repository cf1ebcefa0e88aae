import io
import json
import struct

import pytest
import wandb
from PIL import Image
from results.runs import LORA, PROMPT, evaluations, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from cosmos25.evaluation.charts import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, Series, lay_out


def wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, and pieces of records that each have a header of 7 bytes."""
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 2**15) in range(1, 7):
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : (at := at + 7 + length)]
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(record)
            record = b""


@pytest.fixture(scope="module")
def resumed_run(yellow_cache, tmp_path_factory):
    """Two steps, then back to checkpoint-1 and on to step 3."""
    run = tmp_path_factory.mktemp("tracked")
    flags = ["--report_to", "wandb,tensorboard", "--validation_prompt", PROMPT, "--validation_steps", 3]
    flags += ["--eval_fraction", 0.25, "--checkpointing_steps", 1, "--num_inference_steps", 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for kind in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{kind}_DIR", str(tmp_path_factory.mktemp("wandb")))
        train(yellow_cache, run, *flags)
        train(yellow_cache, run, *flags, "--max_train_steps", 3, "--resume_from_checkpoint", "checkpoint-1")
        wandb.teardown()
    return run


def test_wandb_gets_numbers_and_videos_and_a_resumed_run_keeps_its_id(resumed_run):
    records = [
        record for path in sorted(resumed_run.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(path)
    ]
    first, second = (record.run.run_id for record in records if record.HasField("run"))
    assert first == second
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [row["step"] for row in rows if "loss" in row] == [1, 2, 2, 3]
    logged = {row["step"]: row["eval_loss"] for row in rows if "eval_loss" in row}
    assert logged == {line["step"]: line["eval_loss"] for line in evaluations(resumed_run)}
    assert [row["step"] for row in rows if row.get("validation/0.caption") == PROMPT] == [0, 2, 3]
    assert len(list(resumed_run.glob("wandb/offline-run-*/files/media/videos/**/*.mp4"))) == 3


def test_tensorboard_gets_each_step_once_and_moving_pictures(resumed_run):
    events = EventAccumulator(str(resumed_run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3]
    expected = [line["eval_loss"] for line in evaluations(resumed_run)]
    assert [event.value for event in events.Scalars("eval_loss")] == pytest.approx(expected)
    gif = Image.open(io.BytesIO(events.Images("validation/0")[-1].encoded_image_string))
    assert (gif.size, gif.n_frames) == ((64, 32), 9)


def test_a_tracker_that_fails_stops_nothing(yellow_cache, tmp_path, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise ConnectionError("down")

    monkeypatch.setattr(wandb, "init", refuse)
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", refuse)
    assert (train(yellow_cache, tmp_path, "--report_to", "wandb,tensorboard") / LORA).exists()
    assert caplog.text.count("wandb failed") == caplog.text.count("tensorboard failed") == 1


def test_the_report_has_the_runs_figures(lora_run):
    page = (lora_run / "report.html").read_text(encoding="utf-8")
    start, *_, last = evaluations(lora_run)
    assert all(f"<td>{line[key]:.4f}</td>" in page for line in (start, last) for key in line if "loss" in key)
    assert page.count("<svg") == 7 and "Step 2 of 2" in page


@pytest.mark.parametrize("values", [[0.0], [3e-5] * 3, [1, float("nan"), -2], [1e30, 0], list(range(100_000))])
def test_a_chart_holds_any_curve(values):
    ((_, points),) = (chart := lay_out("", "step", [Series("", range(len(values)), values)])).lines
    assert 0 < len(points) <= MAX_POINTS and 2 <= len(chart.y_ticks) <= 8
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in points)
    assert (points[0][1] > points[-1][1]) == (values[0] < values[-1])
