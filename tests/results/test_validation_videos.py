import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from results.runs import (
    LORA,
    PROMPT,
    RECORDER,
    decoded,
    gap,
    generate,
    stock_pipeline,
    stock_video,
    train,
    write_picture,
)

import preprocess
from cosmos25 import InputError
from cosmos25.data.frames.video import read_clip


def test_they_are_what_the_stock_pipeline_makes_of_the_saved_adapter(yellow_cache, tmp_path, recorder, device):
    picture = write_picture(tmp_path / "start.png")
    clip = shutil.copy(yellow_cache.parent / "clips" / "00000.mp4", tmp_path)
    data = [
        {"caption": PROMPT, "image_path": None, "video_path": None, "num_inference_steps": 3, "width": 48},
        {"caption": "From a picture", "image_path": "start.png", "num_frames": 5},
        {"caption": "From a video", "video_path": "00000.mp4"},
    ]
    (tmp_path / "validation.json").write_text(json.dumps({"data": data}))
    flags = ["--validation_file", tmp_path / "validation.json", "--lora_alpha", 64, "--lora_dropout", 0.5]
    run = train(yellow_cache, tmp_path / "run", *flags, *RECORDER)

    frames = [Image.fromarray(frame) for frame in read_clip(tmp_path / clip, height=32, width=32, num_frames=9)]
    expected = []
    for pipeline in (stock_pipeline(device), stock_pipeline(device, run)):
        expected.append(stock_video(pipeline, width=48))
        expected.append(stock_video(pipeline, "From a picture", image=picture, num_frames=5))
        expected.append(stock_video(pipeline, "From a video", video=frames))
    assert recorder.prompts == [entry["caption"] for entry in data]
    assert max(gap(*pair) for pair in zip(recorder.videos, expected, strict=True)) <= 1
    assert min(gap(base, tuned) for base, tuned in zip(expected[:3], expected[3:], strict=True)) > 5


@pytest.mark.slow
def test_a_long_one_is_generates(yellow_cache, tmp_path):
    (tmp_path / "long.json").write_text(json.dumps({"caption": PROMPT, "total_frames": 13}))
    run = train(yellow_cache, tmp_path / "run", "--validation_file", tmp_path / "long.json", "--max_train_steps", 1)
    generate(tmp_path, "--prompt_file", tmp_path / "long.json")
    (validated,) = map(decoded, run.glob("validation/step-0/*.mp4"))
    (generated,) = map(decoded, tmp_path.glob("*.mp4"))
    assert len(validated) == 13 and np.abs(validated.astype(int) - generated).mean() < 1


@pytest.mark.slow
def test_large_ones_are_decoded_in_tiles_and_raw_features_go_through_the_trained_projection(
    yellow_cache, tmp_path, recorder
):
    data = ["--dataset_name", str(yellow_cache.parent / "clips"), "--output_dir", str(tmp_path / "raw")]
    preprocess.main(preprocess.parse_args([*data, "--raw_text", "--buckets", "9x32x32"]))
    (file := tmp_path / "wide.json").write_text('[{"caption": "a", "height": 16, "width": 288, "num_frames": 1}]')
    run = train(
        tmp_path / "raw", tmp_path / "run", "--validation_file", file, "--lora_layers", "crossattn_proj.0", *RECORDER
    )
    for tiling in (["--vae_tiling"], []):
        generate(tmp_path / "videos", "--weights", run, "--prompt_file", file, *tiling, *RECORDER)
    base, validation, tiled, whole = recorder.videos
    assert gap(validation, tiled) <= 1 < min(gap(validation, whole), gap(validation, base))


def test_the_base_models_video_is_beside_each_in_the_report_and_the_card(lora_run):
    (base,) = (lora_run / "validation" / "step-0").glob("*.mp4")
    tuned = lora_run / "validation" / "step-2" / base.name
    (widget,) = yaml.safe_load((lora_run / "README.md").read_text().split("---")[1])["widget"]
    left, right = np.split(decoded(lora_run / widget["output"]["url"]).astype(int), 2, axis=2)
    assert np.abs(left - decoded(base)).mean() < np.abs(left - decoded(tuned)).mean()
    assert np.abs(right - decoded(tuned)).mean() < np.abs(right - decoded(base)).mean()
    assert widget["text"] == PROMPT
    assert f'<video src="{widget["output"]["url"].replace("shared/", "")}"' in (lora_run / "report.html").read_text()


@pytest.mark.slow
def test_a_resumed_run_loads_no_text_encoder_and_forgets_undone_videos(yellow_cache, tmp_path, monkeypatch):
    prompt = "<script>alert(1)</script> {{ 7 * 7 }} é"
    flags = ["--validation_prompt", prompt, "--checkpointing_steps", 1]
    train(yellow_cache, tmp_path, *flags)
    monkeypatch.setattr("transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained", None)
    more = ["--max_train_steps", 3, "--validation_steps", 3, "--resume_from_checkpoint", "checkpoint-1"]
    train(yellow_cache, tmp_path, *flags, *more)
    assert sorted(path.name for path in tmp_path.glob("validation/step-*")) == ["step-0", "step-1", "step-3"]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }} é" in page


@pytest.mark.slow
@pytest.mark.parametrize("good_videos", [0, 1])
def test_a_failure_stops_the_run_before_step_1_and_never_after(
    yellow_cache, tmp_path, recorder, monkeypatch, caplog, good_videos
):
    def check(self, frames):
        if len(self.videos) == good_videos:
            raise torch.OutOfMemoryError("no room")
        self.videos.append(frames)
        return frames

    monkeypatch.setattr(recorder, "check_video_safety", check)
    flags = ["--validation_prompt", PROMPT, "--validation_steps", 1, *RECORDER]
    if good_videos:
        assert (train(yellow_cache, tmp_path, *flags) / LORA).exists()
        assert caplog.text.count("no room") == 2
    else:
        with pytest.raises(InputError, match="no room"):
            train(yellow_cache, tmp_path, *flags)
        assert '"loss"' not in (tmp_path / "metrics.jsonl").read_text()


def test_what_the_checker_refuses_is_never_written(yellow_cache, tmp_path, recorder, monkeypatch, caplog):
    with pytest.raises(InputError, match="A forbidden ball"):
        train(yellow_cache, tmp_path, "--validation_prompt", "A forbidden ball", *RECORDER)
    monkeypatch.setattr(recorder, "check_video_safety", lambda self, frames: None)
    train(yellow_cache, tmp_path, "--validation_prompt", PROMPT, *RECORDER)
    assert any(record.levelname == "ERROR" and PROMPT in record.message for record in caplog.records)
    assert not list(tmp_path.rglob("*.mp4"))
