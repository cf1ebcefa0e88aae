"""A researcher's own conditioning, from the dataset through validation to generate.py and WorldModel."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from frozen import documented_edit, edited
from results.runs import RECORDER, Recorder, decoded, export, gap, generate
from robots import write_robot
from runs import FSDP, FULL, LORA, ROOT, SHAPE, assert_equivalent, column, finish, start, train

import cosmos25
from cosmos25 import InputError
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.model import shapes
from cosmos25.storage.video_writer import write_mp4

PASS = "    return model(**inputs, return_dict=False)[0]\n"
ATTACH = 'They are trained, saved and resumed with it."""\n'
FLAG = '    add("--use_8bit_adam"'
# It notes each pose that it gets outside training, and shifts the velocity by it.
POSE = [
    (FLAG, f'    add("--gain", type=float, default=1.0)\n    add("--notes", default="")\n{FLAG}'),
    (
        PASS,
        """    pose = batch["extra"]["pose"]
    if args.notes and not torch.is_grad_enabled() and "latents" not in batch:
        with open(args.notes, "a") as file:
            print(pose[0, :, 0].tolist(), file=file)
    return model(**inputs, return_dict=False)[0] + args.gain * pose.mean((1, 2)).view(-1, 1, 1, 1, 1) / 1000
""",
    ),
]


def write_trainer(folder, changes, name=LORA):
    path = folder / f"mine_{folder.name}_{len(list(folder.glob('mine_*')))}.py"
    path.write_text(edited((ROOT / f"{name}.py").read_text(), changes))
    return path


def documented(title):
    return documented_edit(ROOT / "docs/editing.md", title)


def train_with(trainer, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(trainer.parent)
        return train(trainer.stem, *arguments)


def notes(path):
    """Each distinct line, in order."""
    lines = [json.loads(line) for line in dict.fromkeys(path.read_text().splitlines())]
    path.unlink()
    return lines


def made(folder, *flags):
    Recorder.videos.clear()
    generate(folder, *RECORDER, *flags)
    return Recorder.videos[0]


def write_controlled_clips(folder, count):
    """The caption does not say where the ball goes. Its control video, in white, does."""
    for number, (_, _, motion) in enumerate(shapes.scenes(count)):
        for suffix, rgb in (("", shapes.COLORS["red"]), (".control", shapes.COLORS["white"])):
            clip = shapes.draw_clip(rgb, "ball", motion, np.random.default_rng(number))
            write_mp4(folder / f"{number:05}{suffix}.mp4", clip)
        (folder / f"{number:05}.txt").write_text("A red ball moves.")
    return folder


@pytest.mark.slow
def test_a_control_video_steers_the_miniature(tmp_path):
    mine = write_trainer(tmp_path, documented("A control video"))
    clips = write_controlled_clips(tmp_path / "clips", 32)
    flags = "--aligned_column control --max_train_steps 150 --train_batch_size 4 --rank 8 --learning_rate 5e-3"
    run = train_with(mine, clips, tmp_path / "run", SHAPE, flags, "--lr_scheduler linear --cfg_dropout 0")
    for motion in shapes.MOTIONS:
        control = shapes.draw_clip(shapes.COLORS["white"], "ball", motion, np.random.default_rng(99))
        write_mp4(tmp_path / "new.mp4", control)
        flags = "--prompt", "A red ball moves.", "--guidance_scale", 1, "--num_inference_steps", 8
        video = made(
            tmp_path / "out", "--weights", run, "--trainer", mine, f"--extra=control={tmp_path}/new.mp4", *flags
        )
        assert shapes.judge(video) == ("red", motion)
        assert np.abs(shapes.center_of(video) - shapes.center_of(control)).mean() < 1.5


@pytest.fixture(scope="module")
def controlled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("controlled")
    mine, clips = write_trainer(folder, documented("A control video")), write_controlled_clips(folder / "clips", 4)
    flags = "--aligned_column control --max_train_steps 2 --learning_rate 0.05 --rank 2 --trigger_word sks"
    return mine, clips, train_with(mine, clips, folder / "run", SHAPE, flags)


def test_a_clip_of_the_dataset_gives_what_its_files_give(controlled, tmp_path):
    mine, clips, run = controlled
    flags = "--weights", run, "--trainer", mine
    of_clip = made(tmp_path, *flags, "--dataset_name", clips, "--episode", "00001")
    by_file = [
        made(tmp_path, *flags, "--prompt", "A red ball moves.", "--extra", f"control={clips}/0000{number}.control.mp4")
        for number in (1, 2)
    ]
    assert gap(of_clip, by_file[0]) == 0 and gap(*by_file) > 10
    assert json.loads((tmp_path / "videos.jsonl").read_text().splitlines()[0])["prompt"] == "sks A red ball moves."


def test_weights_that_need_a_trainer_or_an_extra_say_so(controlled, tmp_path):
    mine, clips, run = controlled
    control = f"--extra=control={clips}/00000.control.mp4"
    for flags, message in [
        ([], "pass --trainer"),
        (["--trainer", mine], "reads 'control': pass --extra control=FILE"),
        (["--trainer", mine, "--extra", "depth=a.mp4"], r"extras \['control'\], and not 'depth'"),
        (["--trainer", mine, "--extra", "control=absent.mp4"], "cannot read control from absent.mp4"),
        (["--trainer", mine, control, "--total_frames", 13], "control lasts 9 frames, and the video 13"),
        (["--trainer", ROOT / f"{LORA}.py", control], "differ in control_embed.weight"),
        (["--trainer", ROOT / "export.py", control], "takes a copy of a trainer"),
        ([control], "--extra is for the predict_velocity of a --trainer"),
    ]:
        with pytest.raises(InputError, match=message):
            generate(tmp_path / "out", "--weights", run, "--prompt", "A ball.", *flags)
    for kind in ("nvidia", "comfyui"):
        with pytest.raises(InputError, match="predict through an edited trainer"):
            export(run, kind, tmp_path / kind)
    assert "'--trainer', 'mine.py'" in (run / "README.md").read_text()


@pytest.mark.slow
def test_an_export_and_an_offloaded_model_run_the_edit_too(controlled, tmp_path):
    mine, clips, run = controlled
    flags = "--trainer", mine, "--dataset_name", clips
    expected = made(tmp_path / "out", "--weights", run, *flags)
    assert gap(made(tmp_path / "out", "--weights", export(run, "merged", tmp_path / "merged"), *flags), expected) <= 2
    assert gap(made(tmp_path / "out", "--weights", run, "--offload", "model", *flags), expected) <= 2
    assert gap(made(tmp_path / "out", "--weights", run, "--mixed_precision", "bf16", *flags), expected) < 100


@pytest.mark.slow
@pytest.mark.parametrize("environment", [None, FSDP], ids=["DDP", "FSDP2"])
def test_a_control_video_trains_and_validates_on_two_ranks(controlled, tmp_path, monkeypatch, environment):
    mine, _, run = controlled
    flags = "--max_train_steps 2 --rank 2 --validation_prompt ball --num_inference_steps 1"
    alone = train_with(mine, run / "cache", tmp_path / "alone", flags, "--train_batch_size 2")
    monkeypatch.syspath_prepend(mine.parent)
    finish(start(mine.stem, run / "cache", tmp_path / "two", flags, ranks=2, environment=environment))
    assert_equivalent(tmp_path / "two", alone)
    (one,), (two,) = ((each / "validation/step-2").glob("????????.mp4") for each in (alone, tmp_path / "two"))
    assert gap(decoded(one), decoded(two)) < 20


@pytest.fixture(scope="module")
def posed(tmp_path_factory):
    """A world model at half the dataset's rate. The pose of an episode's frame i is 100 * episode + i."""
    folder = tmp_path_factory.mktemp("posed")
    write_robot(folder / "arm", episodes=3)
    for episode in range(3):
        pose = pd.DataFrame({"timestamp": np.arange(17) / 16, "x": 100.0 * episode + np.arange(17), "y": 0.0})
        pose.to_csv(folder / f"arm/{episode}.pose.csv", index=False)
    mine = write_trainer(folder, POSE)
    flags = "--action_column action --aligned_column pose --fps 8 --height 32 --width 32 --num_frames 5 --rank 2"
    flags += " --max_train_steps 1 --eval_fraction 0.3 --num_inference_steps 1 --gain 30"
    return mine, train_with(mine, folder / "arm", folder / "run", flags, "--notes", folder / "notes"), folder


def test_validation_a_replay_and_an_episode_get_each_chunks_own_pose(posed, tmp_path):
    mine, run, folder = posed
    ((first, *others),) = notes(folder / "notes")
    assert first % 100 == 0 and others == [first + 2, first + 4, first + 6, first + 8]

    replayed = made(tmp_path, "--weights", run, "--trainer", mine, "--dataset_name", folder / "arm", "--episode", 1)
    assert notes(folder / "notes") == [[100, 102, 104, 106, 108], [108, 110, 112, 114, 116]]

    model = cosmos25.WorldModel.from_pretrained(run, trainer=mine)
    actions = json.loads((folder / "arm/metadata.jsonl").read_text().splitlines()[1])["action"]
    pd.read_csv(folder / "arm/1.pose.csv")[["y", "timestamp", "x"]].to_csv(tmp_path / "pose.csv")
    episode = model.start(replayed[0], extra={"pose": tmp_path / "pose.csv"}, num_inference_steps=2, sampler="stock")
    assert gap(np.concatenate([episode.step(actions[:8]), episode.step(actions[8:])]), replayed[1:]) == 0
    assert notes(folder / "notes") == [[100, 102, 104, 106, 108], [108, 110, 112, 114, 116]]
    with pytest.raises(ValueError, match="pose lasts 9 frames"):
        episode.step(actions[:2])
    other = model.rollout(
        replayed[0], actions, extra={"pose": np.zeros((17, 2))}, num_inference_steps=2, sampler="stock"
    )
    assert gap(other, replayed) > 10
    notes(folder / "notes")


def test_published_weights_keep_a_trainers_numbers_and_not_its_paths(posed, tmp_path, caplog):
    mine, run, folder = posed
    flags = TrainingInfo.read(export(run, "diffusers", tmp_path / "out")).trainer_flags
    assert flags["gain"] == 30 and "notes" not in flags and flags == TrainingInfo.read(run).trainer_flags
    cosmos25.WorldModel.from_pretrained(tmp_path / "out", trainer=mine)
    assert "The weights do not record notes" in caplog.text


def test_a_trainer_that_a_run_holds_is_never_imported(posed, tmp_path):
    run = shutil.copytree(posed[1], tmp_path / "run")
    for copy in run.glob("*.py"):
        copy.write_text("raise KeyboardInterrupt")
    with pytest.raises(Exception, match="pass --trainer"):
        cosmos25.WorldModel.from_pretrained(run)


HOOK = "    transformer.proj_out.register_forward_hook(lambda layer, inputs, output: 2 * output)\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "needs_trainer"),
    [
        (documented("A trainable head"), False),
        ([(PASS, f"    # my note\n\n{PASS}")], False),
        ([(ATTACH, f"{ATTACH}    transformer.rope.h_ntk_factor *= 2\n")], True),
        ([(ATTACH, ATTACH + HOOK)], True),
        ([(PASS, PASS.replace("[0]", "[0] / 2"))], True),
        ([('"timestep": timestep,', '"timestep": timestep.clamp(0.1, 0.9),')], True),
    ],
    ids=["head", "comment", "setting", "hook", "output", "input"],
)
def test_only_an_edit_of_the_prediction_needs_the_trainer(cache, tmp_path, changes, needs_trainer):
    run = train_with(write_trainer(tmp_path, changes), cache, tmp_path / "run", "--max_train_steps 1 --rank 1")
    assert bool(TrainingInfo.read(run).trainer_flags) == needs_trainer


@pytest.mark.slow
def test_a_stock_layer_that_an_edit_replaces_gets_its_trained_weights(cache, tmp_path):
    fresh = "    class Mine(torch.nn.Linear): ...\n"
    fresh += "    transformer.proj_out = Mine(*transformer.proj_out.weight.T.shape, bias=False)\n"
    mine = write_trainer(tmp_path, [(ATTACH, ATTACH + fresh)], FULL)
    run = train_with(mine, cache, tmp_path / "run", "--max_train_steps 1")
    assert gap(*(made(tmp_path / "out", "--weights", run, "--trainer", mine, "--prompt", "A ball.") for _ in "ab")) == 0


def test_validation_names_an_entry_that_only_training_has(cache, tmp_path):
    mine = write_trainer(tmp_path, [(PASS, PASS.replace("[0]", '[0] + 0 * batch["noise"]'))])
    with pytest.raises(InputError, match="predict_velocity reads 'noise', and sampling has only"):
        train_with(mine, cache, tmp_path / "run", "--max_train_steps 1 --validation_prompt ball")


@pytest.mark.slow
@pytest.mark.parametrize("name", [LORA, FULL])
def test_a_sigma_for_each_frame(cache, tmp_path, name):
    terms = (
        "    return error.square().mean(dim=(1, 2, 3, 4))\n",
        '    return {"flow": error.square().mean(dim=(1, 2, 3, 4)), "spread": timestep.flatten(1).std(1)}\n',
    )
    mine = write_trainer(tmp_path, [*documented("A σ for each frame"), terms], name)
    flags = "--max_train_steps 2 --eval_fraction 0.3"
    run, plain = train_with(mine, cache, tmp_path / "run", flags), train(name, cache, tmp_path / "plain", flags)
    assert min(column(run, "loss/spread")) > 0.01 and column(run, "eval_loss/spread") == pytest.approx([0, 0], abs=1e-6)
    assert column(run, "eval_loss/flow")[0] == pytest.approx(column(plain, "eval_loss")[0], rel=1e-5)
    assert not TrainingInfo.read(run).trainer_flags
