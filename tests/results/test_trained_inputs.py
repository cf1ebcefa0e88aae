"""A model runs on exactly the inputs that it was trained on: its cameras, context, rate, names and units."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import CosmosTransformer3DModel
from PIL import Image
from results.runs import PROMPT, RECORDER, decoded, export, gap, generate, stock_pipeline, stock_video, train
from robots import CAMERAS, JOINTS, arm_actions, arm_frames, write_arm
from safetensors import safe_open

import cosmos25
from cosmos25 import InputError
from cosmos25.convert.training_info import Camera, TrainingInfo
from cosmos25.data.cache.ground_truth import read_truth
from cosmos25.generation.cameras import to_cameras, to_model_frame
from cosmos25.model import shapes
from cosmos25.model.files import INFO_FILE
from cosmos25.publishing.card_code import example_code
from cosmos25.storage.video_writer import write_mp4
from cosmos25.training.edits import echo

ARM = ["--action_column", "action", "--height", 32, "--width", 64, "--num_frames", 9, "--rank", 2]
QUICK = {"num_inference_steps": 2, "sampler": "stock"}
VIEW = {"high": arm_frames(1, 0)[0], "wrist": arm_frames(1, 1)[0]}
ACTIONS = arm_actions(1)


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm") / "data")


@pytest.fixture(scope="module")
def tiled(arm):
    """Two cameras, at half the dataset's rate."""
    return train(arm, arm.with_name("tiled"), *ARM, "--tile_cameras", "--fps", 5, "--eval_fraction", 0.25)


@pytest.fixture(scope="module")
def model(tiled):
    return cosmos25.WorldModel.from_pretrained(tiled, mixed_precision="no")


@pytest.fixture
def passes():
    """The clean latent frames of each pass that samples. The comparisons before step 1 have shorter texts."""
    seen = []

    def note(module, args, kwargs, output):
        if not isinstance(module, CosmosTransformer3DModel) or torch.is_grad_enabled() or module.forward is echo:
            return
        if kwargs["encoder_hidden_states"].shape[1] == 512:
            seen.append(int(kwargs["condition_mask"][0, 0, :, 0, 0].sum()))

    with torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True):
        yield seen


def test_the_record_has_the_cameras_the_context_and_each_numbers_name_and_range(tiled):
    info = TrainingInfo.read(tiled)
    high, wrist = CAMERAS
    assert info.cameras == (Camera(high, 48, 64, 0, 0), Camera(wrist, 24, 40, 0, 1))
    assert (info.context_frames, info.fps, info.actions.frame_skip) == ((1,), 5, 2)
    assert list(info.actions.names) == JOINTS and info.extras is None
    assert info.actions.low == pytest.approx([0.8, -0.2, -2.2], abs=0.03)
    assert info.actions.high == pytest.approx([1.2, 0.2, -1.8], abs=0.03)
    assert '"lift", "pan", "roll"' in (tiled / "README.md").read_text()


def test_named_cameras_make_the_frame_that_training_saw(tiled, model):
    row = next(
        row
        for row in pd.read_parquet(tiled / "cache/index").to_dict("records")
        if read_truth(tiled / "cache", row) is not None
    )
    episode = int(row["source"].partition("episode_")[2][:6])
    view = {name: arm_frames(episode, number)[round(10 * row["start_seconds"])] for number, name in enumerate(CAMERAS)}
    assert gap(to_model_frame(dict(reversed(view.items())), model.info), read_truth(tiled / "cache", row)[0]) <= 4


def test_cameras_come_out_by_name_at_their_own_sizes(model):
    videos = model.rollout(VIEW, ACTIONS[:4], **QUICK)
    assert {name: video.shape for name, video in videos.items()} == {"high": (3, 48, 64, 3), "wrist": (3, 24, 40, 3)}
    whole = model.rollout(to_model_frame(VIEW, model.info), ACTIONS[:4], **QUICK)
    for video, half in zip(videos.values(), np.split(whole, 2, axis=2), strict=True):
        assert video.mean(axis=(1, 2)) == pytest.approx(half.mean(axis=(1, 2)), abs=2)
    stacked = {name: np.stack([picture] * 3) for name, picture in VIEW.items()}
    for batch in (stacked, [VIEW] * 3):
        episode = model.start(batch, **QUICK)
        assert gap(episode.step(np.stack([ACTIONS[:4]] * 3))["wrist"][2], videos["wrist"][1:]) <= 2
        assert episode.observation["high"].shape == (3, 48, 64, 3)


@pytest.mark.parametrize(
    "frames",
    [list(VIEW.values()), VIEW["high"], VIEW["high"][::2, ::2], {"high": VIEW["high"]}, VIEW | {"side": VIEW["high"]}],
)
def test_a_model_of_two_cameras_takes_neither_one_nor_a_list(model, frames):
    with pytest.raises(InputError, match="high.*wrist"):
        model.start(frames)


def test_a_crop_goes_back_to_its_place_in_the_cameras_picture():
    info = TrainingInfo(height=32, width=32, cameras=(Camera("top", 64, 96),))
    picture = np.tile(2 * np.arange(96, dtype=np.uint8)[:, None], (64, 1, 3))
    frame = to_model_frame({"top": picture}, info)
    same, dark = to_cameras(np.stack([frame, 0 * frame]), {"top": picture}, info)["top"]
    assert gap(same, picture) <= 2 and not dark[:, 16:80].any() and gap(dark[:, 80:], picture[:, 80:]) == 0


def test_the_cards_code_names_the_cameras(tiled, monkeypatch):
    monkeypatch.setitem(cosmos25.WorldModel.start.__kwdefaults__, "num_inference_steps", 1)
    exec(example_code(TrainingInfo.read(tiled), str(tiled), None), names := {})
    assert names["video"]["wrist"].shape == (9, 24, 40, 3)


@pytest.mark.slow
def test_a_replay_takes_the_cameras_and_checks_the_rate(arm, tiled, model, tmp_path, recorder):
    generate(tmp_path, "--weights", tiled, "--dataset_name", arm, "--episode", 1, *RECORDER)
    (video,) = recorder.videos
    assert gap(video[0], to_model_frame(VIEW, model.info)) <= 4 and len(video) == 13
    swapped = write_arm(tmp_path / "swapped", order=(2, 0, 1))
    generate(tmp_path, "--weights", tiled, "--dataset_name", swapped, "--episode", 1, *RECORDER)
    assert gap(*recorder.videos) == 0
    generate(
        tmp_path, "--weights", tiled, "--dataset_name", arm, "--episode", 1, "--camera", "wrist", "high", *RECORDER
    )
    assert gap(*recorder.videos[1:]) == 0
    with pytest.raises(InputError, match="--camera"):
        generate(tmp_path, "--weights", tiled, "--dataset_name", arm, "--camera", "high")
    with pytest.raises(InputError, match="episode_000000.* 30 .* 10"):
        generate(tmp_path, "--weights", tiled, "--dataset_name", write_arm(tmp_path / "fast", fps=30))


def test_a_plan_goes_by_its_names_and_is_checked_for_its_units(tiled, model, tmp_path, recorder, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, picture in VIEW.items():
        Image.fromarray(picture).save(f"{name}.png")
    flags = "--weights", tiled, *RECORDER, "--actions", "plan.csv", "--image"
    named = "wrist=wrist.png", "observation.images.high=high.png"
    plan = pd.DataFrame(ACTIONS[:6], columns=JOINTS)
    plan[["roll", "lift", "pan"]].to_csv("plan.csv")
    generate("out", *flags, *named)
    assert gap(recorder.videos[0], model.rollout(to_model_frame(VIEW, model.info), ACTIONS[:6], **QUICK)) == 0
    assert decoded(tmp_path / "out/0001-plan-seed0-wrist.mp4").shape == (4, 24, 40, 3)
    assert gap(recorder.videos[0], model.rollout(to_model_frame(VIEW, model.info), plan[JOINTS[::-1]], **QUICK)) == 0
    assert "roll" not in caplog.text

    plan.assign(roll=np.degrees(plan.roll)).to_csv("plan.csv")
    generate("out", *flags, *named)
    assert re.search(r"'roll'.* -12\d.* -2\.", caplog.text)
    with pytest.raises(InputError, match="--image high="):
        generate("out", *flags, "high.png")
    plan.rename(columns={"pan": "yaw"}).to_csv("plan.csv")
    with pytest.raises(InputError, match="plan.csv.*'yaw'"):
        generate("out", *flags, *named)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_way_of_cutting_the_actions_keeps_time_and_ends_chunks_alike(model, seed):
    frame, actions = to_model_frame(VIEW, model.info), arm_actions(0, 35)
    whole = model.start(frame, num_inference_steps=1).step(actions)
    cuts = np.sort(np.random.default_rng(seed).integers(0, 36, 3 + 3 * seed))
    episode = model.start(frame, num_inference_steps=1)
    pieces = np.concatenate([episode.step(part) for part in np.split(actions, cuts)])
    assert len(pieces) == len(whole) == 17 and np.array_equal(pieces[7::8], whole[7::8])
    assert len(model.rollout(frame, actions, num_inference_steps=1)) == 19


def test_an_observation_is_a_copy_and_can_be_assigned(model):
    frame = to_model_frame(VIEW, model.info)
    episode = model.start(frame, **QUICK)
    frames = episode.step(ACTIONS[:5])
    assert np.array_equal(episode.observation, frames[-1]) and not np.shares_memory(episode.observation, frames)
    episode.observation = 255 - frame
    assert np.array_equal(episode.observation, 255 - frame)
    assert np.array_equal(episode.step(ACTIONS[5:8]), model.start(255 - frame, **QUICK).step(ACTIONS[4:8]))


def test_an_adapter_on_a_world_model_leaves_its_inputs_alone(tiled, model, lora_run, caplog):
    caplog.set_level("INFO", "cosmos25")
    stacked = cosmos25.WorldModel.from_pretrained([tiled, lora_run], offload="none")
    assert not hasattr(stacked.transformer, "_diffusers_hook") and "2 --weights" in caplog.text
    assert stacked.info.tiles == model.info.tiles and stacked.info.contexts == [1]


@pytest.mark.slow
def test_a_model_of_two_clean_frames_always_gets_two(arm, tmp_path, passes, caplog):
    flags = "--conditional_frame_probs", "0,0,1", "--eval_fraction", 0.25, "--max_train_steps", 1
    run = train(arm, tmp_path / "run", *ARM, *flags)
    generate(tmp_path / "out", "--weights", run, "--dataset_name", arm)
    model, frames = cosmos25.WorldModel.from_pretrained(run), arm_frames(0, 0)
    video = model.rollout(frames[4], ACTIONS[:8], history=frames[:4], **QUICK)
    assert set(passes) == {2} and model.chunk_length == 4 and "history=" not in caplog.text

    assert gap(model.rollout(frames[4], ACTIONS[:8], **QUICK), video) > 0 and "history=" in caplog.text
    assert set(passes) == {2}


def test_weights_without_the_new_fields_run_as_released(tiled, tmp_path, passes):
    run = shutil.copytree(tiled, tmp_path / "run")
    content = json.loads((run / INFO_FILE).read_text())
    released = {key: value for key, value in content.items() if key not in ("cameras", "context_frames", "extras")}
    released["actions"] = {key: content["actions"][key] for key in ("size", "frame_skip", "mean", "std")}
    (run / INFO_FILE).write_text(json.dumps(released))
    videos = cosmos25.WorldModel.from_pretrained(run).rollout(list(VIEW.values()), [ACTIONS[:2]] * 2, **QUICK)
    assert videos.shape == (2, 2, 32, 64, 3) and set(passes) == {1}


@pytest.mark.parametrize(("contexts", "start", "clean"), [((1,), "--video", [1, 1]), ((5,), "--image", [2, 2])])
def test_a_video_model_continues_from_the_context_it_knows(lora_run, tmp_path, passes, contexts, start, clean):
    run = shutil.copytree(lora_run, tmp_path / "run")
    dataclasses.replace(TrainingInfo.read(run), context_frames=contexts).write(run)
    write_mp4(tmp_path / "a.mp4", arm_frames(0, 0))
    flags = "--prompt", PROMPT, start, tmp_path / "a.mp4", "--total_frames", 12, "--guidance_scale", 1
    generate(tmp_path, "--weights", run, *flags, "--num_inference_steps", 1)
    assert passes == clean and len(decoded(next(tmp_path.glob("0001*.mp4")))) == 12


@pytest.mark.slow
def test_validation_and_exports_have_the_trigger_word(tmp_path, recorder, device):
    shapes.write_clips(tmp_path / "clips", 2, seed=0)
    flags = "--height", 32, "--width", 32, "--num_frames", 9, "--trigger_word", "sks", "--validation_prompt", PROMPT
    run = train(tmp_path / "clips", tmp_path / "run", *flags, *RECORDER)
    assert gap(recorder.videos[0], stock_video(stock_pipeline(device), f"sks {PROMPT}")) <= 2
    out = export(run, "comfyui", tmp_path / "out")
    (file,) = out.glob("*.safetensors")
    assert safe_open(file, "pt").metadata()["modelspec.trigger_phrase"] == "sks"
    assert 'trigger word: "sks"' in (out / "README.md").read_text()
