import dataclasses
import itertools
import json
import re
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from results.runs import PROMPT, RECORDER, decoded, export, gap, generate, save_world_model, stock_pipeline
from safetensors.torch import load_file, save_file
from transformers import Qwen2_5_VLForConditionalGeneration

import cosmos25
from cosmos25 import InputError
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.generation.guardrail import BlockedError
from cosmos25.model import shapes
from cosmos25.model.actions import BRIDGE_SCALE, Normalizer
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, INFO_FILE, MINIATURE_DIR
from cosmos25.publishing.card_code import example_code
from cosmos25.storage.video_writer import write_mp4

SPEC = Normalizer(2, 1, (100.0, 0.0), (10.0, 0.5))
INFO = TrainingInfo("miniature", None, None, -1.0, 3, 32, 32, 9, 5, caption=PROMPT, actions=SPEC)
FRAMES = shapes.draw_clip((235, 30, 30), "ball", "left", np.random.default_rng(0))[[0, 8]]
ACTIONS = np.random.default_rng(0).normal(SPEC.mean, SPEC.std, (2, 11, 2))
QUICK = {"num_inference_steps": 2, "sampler": "stock"}


def stock_rollout(pipeline, frame, actions):
    """Chunk by chunk with the stock pipeline, whose transformer gets the normalised actions from a hook."""
    video = [frame]
    generator = torch.Generator().manual_seed(0)
    options = {"height": 32, "width": 32, "num_frames": 9, "guidance_scale": 1, "conditional_frame_timestep": -1}
    for start in range(0, len(actions), 8):
        held = actions.take(np.arange(start, start + 8), axis=0, mode="clip")
        extra = {"actions": torch.tensor((held - SPEC.mean) / SPEC.std, device=pipeline.device)[None]}
        with pipeline.transformer.register_forward_pre_hook(
            lambda _, args, inputs, extra=extra: (args, inputs | extra), with_kwargs=True, prepend=True
        ):
            output = pipeline(
                prompt=PROMPT, image=Image.fromarray(video[-1]), generator=generator, **options, num_inference_steps=2
            )
        video += output.frames[0][1:]
        video = [np.asarray(each) for each in video]
    return np.stack(video[: len(actions) + 1])


@pytest.fixture(scope="module")
def world(tmp_path_factory, device):
    """A folder of weights, and what they make of FRAMES and ACTIONS without having been saved."""
    folder = tmp_path_factory.mktemp("world")
    pipeline = stock_pipeline(device, transformer=save_world_model(folder, INFO))
    with torch.no_grad():
        text = pipeline.encode_prompt(PROMPT)[0]
        save_file({"text": pipeline.transformer.crossattn_proj(text)[0].cpu()}, folder / CAPTION_FILE)
    return folder, np.stack([stock_rollout(pipeline, *each) for each in zip(FRAMES, ACTIONS, strict=True)])


@pytest.fixture
def no_text_encoder(monkeypatch):
    monkeypatch.setattr(Qwen2_5_VLForConditionalGeneration, "from_pretrained", None)


def load(weights, **options):
    return cosmos25.WorldModel.from_pretrained(weights, mixed_precision="no", **options)


@pytest.mark.parametrize(
    ("forward", "offload"), [("tuned", False), ("stock", False), ("auto", True), ("auto", "model")]
)
def test_a_rollout_takes_raw_actions_and_no_text_encoder(world, no_text_encoder, forward, offload):
    model = load(world[0], forward=forward, offload=offload)
    assert hasattr(model.transformer, "tuning") == (forward != "stock")
    videos = model.rollout(FRAMES, ACTIONS, **QUICK)
    assert videos.shape == (2, 12, 32, 32, 3) and gap(videos, world[1]) <= 2
    assert gap(model.rollout(Image.fromarray(FRAMES[1]), torch.tensor(ACTIONS[1]), **QUICK), videos[1]) <= 2
    assert gap(model.rollout(FRAMES, ACTIONS[::-1], **QUICK), videos) > 10
    assert model.transformer.config.use_crossattn_projection


def test_stepping_chunk_by_chunk_gives_the_rollout(world):
    episode = load(world[0]).start(FRAMES, **QUICK)
    assert np.array_equal(episode.observation, FRAMES)
    assert gap(episode.step(ACTIONS[:, :8]), world[1][:, 1:9]) <= 2
    assert gap(episode.observation, world[1][:, 8]) <= 2
    assert gap(episode.step(ACTIONS[:, 8:]), world[1][:, 9:]) <= 2


def test_prompts_and_videos_pass_the_guardrail(world, recorder, monkeypatch):
    model = load(world[0], safety_checker="results.runs:Recorder")
    with pytest.raises(InputError, match="forbidden"):
        model.start(FRAMES, prompt="forbidden")
    answers = iter([np.full((3, 32, 32, 3), 77, np.uint8), None])
    monkeypatch.setattr(recorder, "check_video_safety", lambda self, frames: next(answers))
    episode = model.start(FRAMES[0], **QUICK)
    assert (episode.step(ACTIONS[0, :3]) == 77).all() and (episode.observation == 77).all()
    with pytest.raises(BlockedError):
        episode.step(ACTIONS[0, :3])
    assert recorder.prompts == ["forbidden", PROMPT]


def test_a_wrong_argument_of_a_rollout_is_an_input_error_that_names_it(world):
    model = load(world[0])
    for wrong, named in [
        ({"frames": FRAMES / 255}, "frame.*float64"),
        ({"frames": FRAMES.transpose(0, 3, 1, 2)}, r"frame.*\[3, 32, 32\]"),
        ({"frames": None}, "frame"),
        ({"frames": []}, "frames"),
        ({"frames": {"side": FRAMES[0]}}, "side"),
        ({"actions": ACTIONS[0]}, r"actions.*\[11, 2\]"),
        ({"actions": ACTIONS[..., :1]}, "action.*1.*2"),
        ({"actions": "left"}, "actions"),
        ({"actions": [[1, 2], [3]]}, "actions"),
        ({"frames": FRAMES[0], "actions": [[1, 2], [3, np.nan]]}, "action 2"),
        ({"history": 3}, "history"),
        ({"history": [FRAMES]}, "history"),
        ({"state": [1, 2]}, "--state_column"),
        ({"extra": 3}, "extra"),
        ({"prompt": 3}, "prompt"),
        ({"prompt": ["a", "b", "c"]}, "prompt"),
        ({"negative_prompt": None, "guidance_scale": 2}, "negative_prompt"),
        ({"seed": None}, "seed"),
        ({"seed": 0.5}, "seed"),
        ({"seed": [1, 2, 3]}, "seed"),
        ({"guidance_scale": float("nan")}, "guidance_scale"),
        ({"guidance_scale": None}, "guidance_scale"),
        ({"num_inference_steps": 2.0}, "num_inference_steps"),
        ({"num_inference_steps": 0}, "num_inference_steps"),
        ({"sampler": "ddim"}, "sampler"),
    ]:
        with pytest.raises(InputError, match=named):
            model.rollout(**{"frames": FRAMES, "actions": ACTIONS} | wrong)


@pytest.mark.parametrize(
    "wrong",
    [
        {"weights": None},
        {"weights": []},
        {"base_model": 3},
        {"device": "gpu"},
        {"device": 0.5},
        {"mixed_precision": "fp16"},
        {"offload": "some"},
        {"forward": "fast"},
        {"compile": True},
        {"trainer": 3},
        {"safety_checker": "absent:Checker"},
    ],
    ids=str,
)
def test_a_wrong_argument_of_from_pretrained_is_an_input_error_that_names_it(world, wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        cosmos25.WorldModel.from_pretrained(**{"weights": world[0]} | wrong)


def test_a_step_that_fails_leaves_the_episode_where_it_was(world):
    def run_out_of_memory(*_):
        if next(passes) == 3:
            raise torch.OutOfMemoryError

    model = load(world[0])
    episode = model.start(FRAMES, **QUICK)
    passes = itertools.count(1)
    with model.transformer.register_forward_pre_hook(run_out_of_memory), pytest.raises(torch.OutOfMemoryError):
        episode.step(ACTIONS)
    assert gap(episode.step(ACTIONS), world[1][:, 1:]) <= 2


def test_skipped_frames_lose_no_action():
    spec = Normalizer(1, 3, (0.0,), (1.0,))
    assert spec.by_frame(np.arange(7)[:, None]).tolist() == [[0, 1, 2], [3, 4, 5], [6, 6, 6]]
    assert spec.by_frame([[0, 1, 2]]).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("kind", ["merged", "nvidia", "diffusers"])
def test_an_export_still_follows_its_actions(world, tmp_path, kind, no_text_encoder):
    assert gap(load(export(world[0], kind, tmp_path)).rollout(FRAMES, ACTIONS, **QUICK), world[1]) <= 2


def test_nvidias_checkpoint_is_imported_with_bridges_scale(tmp_path):
    bridge = Normalizer.from_scale(BRIDGE_SCALE)
    trained = save_world_model(tmp_path, dataclasses.replace(INFO, actions=bridge))
    state = torch.load(export(tmp_path, "nvidia", tmp_path / "native") / "model.pt")
    assert torch.equal(state["net.action_embedder_B_3D.fc2.bias"], trained.action_embedder_B_3D.fc2.bias)
    (tmp_path / "download").mkdir()
    torch.save(state, tmp_path / "download" / "ema_bf16.pt")
    imported = export(tmp_path / "download" / "ema_bf16.pt", "diffusers", tmp_path / "imported")
    info = TrainingInfo.read(imported)
    assert (info.actions, info.caption, info.conditional_frame_timestep, info.num_frames) == (bridge, "", -1, 13)
    torch.testing.assert_close(load_file(imported / EXTRA_FILE), load_file(tmp_path / EXTRA_FILE))
    dataclasses.replace(info, height=32, width=32).write(imported)
    assert load(imported).rollout(FRAMES[0], np.zeros((2, 7)), **QUICK).shape == (3, 32, 32, 3)

    flattened = {key: tensor.repeat(1, 3) for key, tensor in state.items() if "action" in key and "fc1.w" in key}
    torch.save(state | flattened, tmp_path / "download" / "tutorial.pt")
    with pytest.raises(InputError, match="tutorial.pt"):
        export(tmp_path / "download" / "tutorial.pt", "diffusers", tmp_path / "out")


def test_a_world_model_never_runs_or_leaves_without_its_actions(world, tmp_path):
    with pytest.raises(InputError, match="--format"):
        export(world[0], "comfyui", tmp_path / "comfy")
    with pytest.raises(InputError, match="--action_column"):
        load(MINIATURE_DIR)
    for lost in (EXTRA_FILE, INFO_FILE):
        (shutil.copytree(world[0], tmp_path / lost) / lost).unlink()
        with pytest.raises(InputError, match=lost):
            load(tmp_path / lost)


def test_the_cards_code_rolls_out_a_world_model(world, monkeypatch):
    monkeypatch.setitem(cosmos25.WorldModel.start.__kwdefaults__, "num_inference_steps", 1)
    exec(example_code(INFO, str(world[0]), None), names := {})
    assert names["video"].shape == (9, 32, 32, 3) and names["frames"].shape == (8, 32, 32, 3)


@pytest.mark.parametrize("is_lora", [True, False])
def test_the_cards_code_makes_a_video_with_stock_diffusers(lora_run, full_run, tmp_path, monkeypatch, is_lora):
    monkeypatch.chdir(tmp_path)
    word = "sks'\n```"
    info = dataclasses.replace(INFO, actions=None, caption=None, trigger_word=word, num_frames=1)
    code = example_code(info, str(lora_run if is_lora else full_run), None if is_lora else "transformer")
    exec(code.replace("generator=", "num_inference_steps=2, generator="), names := {})
    assert decoded(tmp_path / "video.mp4").shape == (1, 32, 32, 3) and "`" not in code
    assert bool(names["pipe"].get_list_adapters()) == is_lora
    real = example_code(
        dataclasses.replace(info, base_model="nvidia/Cosmos-Predict2.5-2B"),
        "lab/model",
        None if is_lora else "transformer",
    )
    assert "diffusers/base/post-trained" in real and not re.search("import.*cosmos25|from cosmos25", real)


@pytest.mark.parametrize("name", ["plan.csv", "plan.json", "plan.npy"])
def test_generate_gives_a_frame_more_than_a_file_has_actions(world, tmp_path, recorder, name):
    np.savetxt(tmp_path / "plan.csv", ACTIONS[0], delimiter=",", header="x,y", comments="")
    (tmp_path / "plan.json").write_text(json.dumps({"fps": 5, "actions": ACTIONS[0].tolist()}))
    np.save(tmp_path / "plan.npy", ACTIONS[0])
    Image.fromarray(FRAMES[0]).save(tmp_path / "first.png")
    generate(
        tmp_path, "--weights", world[0], "--image", tmp_path / "first.png", "--actions", tmp_path / name, *RECORDER
    )
    assert gap(recorder.videos[0], world[1][0]) <= 2
    with av.open(tmp_path / "0001-plan-seed0.mp4") as container:
        assert (container.streams.video[0].frames, container.streams.video[0].average_rate) == (12, 5)


def test_generate_replays_an_episode_beside_its_truth(tmp_path, recorder):
    spec = dataclasses.replace(SPEC, frame_skip=2)
    save_world_model(tmp_path / "run", dataclasses.replace(INFO, caption=None, actions=spec, action_columns=["move"]))
    rows = []
    for number in range(2):
        levels = 10 * np.arange(11, dtype=np.uint8) + 100 * number
        write_mp4(tmp_path / f"data/{number}.mp4", levels.repeat(32 * 32 * 3).reshape(11, 32, 32, 3), fps=10)
        rows.append({"file_name": f"{number}.mp4", "text": f"task {number}", "move": ACTIONS[number].tolist()})
    (tmp_path / "data/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--weights", tmp_path / "run", "--dataset_name", tmp_path / "data", *RECORDER]
    generate(tmp_path / "out", *flags, "--episode", 1)
    truth, predicted = np.split(decoded(tmp_path / "out/0001-1-seed0-compared.mp4"), 2, axis=2)
    assert truth.mean(axis=(1, 2, 3)) == pytest.approx(range(100, 201, 20), abs=4)
    expected = load(tmp_path / "run").rollout(recorder.videos[0][0], ACTIONS[1, :10], prompt="task 1", **QUICK)
    assert gap(recorder.videos[0], expected) <= 2 and predicted.mean() == pytest.approx(expected.mean(), abs=3)
    with pytest.raises(InputError, match="data.* 7"):
        generate(tmp_path / "out", *flags, "--episode", 7)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt a", "--actions"),
        ("--actions plan.csv", "--image"),
        ("--actions plan.csv --image a.png", "plan.csv.*3.*2"),
        ("--actions absent.csv --image a.png", "absent.csv"),
        ("--actions nan.csv --image a.png", "nan.csv.*action 2"),
        ("--actions plan.csv --image a.png --total_frames 40", "--total_frames"),
        ("--actions plan.csv --image a.png --height 40", "height.*32.*48"),
        ("--actions plan.csv --image a.png --num_frames 1", "num_frames"),
        ("--actions plan.csv --image a.png --episode 3", "--episode.*--dataset_name"),
        ("--actions plan.csv --dataset_name data", "--actions.*--dataset_name"),
        ("--image a.png --dataset_name data", "--image.*--dataset_name"),
    ],
)
def test_generate_refuses_bad_actions_before_it_writes(world, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plan.csv").write_text("1,2,3\n")
    (tmp_path / "nan.csv").write_text("1,2\n3,nan\n")
    Image.fromarray(FRAMES[0]).save("a.png")
    with pytest.raises(InputError, match=message):
        generate("out", "--weights", world[0], *flags.split())
    assert not (tmp_path / "out").exists()
