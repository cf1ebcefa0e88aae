"""The commands that made the fixtures of each release."""

import importlib
import re
import runpy
from pathlib import Path

import torch
from runs import FULL, LORA, ROOT, column, reset_accelerate, words

FROZEN_EDITS = ROOT / "tests/release/8cb0f3b/editing.md"
COMMON_FLAGS = (
    "--dataset_name cache --max_train_steps 4 --checkpointing_steps 2 --train_batch_size 2 --learning_rate 1e-3"
    " --eval_fraction 0.2 --conditional_frame_probs 2,1,1 --mixed_precision no --compile off"
)
SMALL_MODEL = "--pretrained_model_name_or_path small_model"
RUNS = {
    "lora": (LORA, "--rank 2 --lora_alpha 4 --lr_scheduler cosine --lr_warmup_steps 1 --gradient_accumulation_steps 2"),
    "lora_8bit": (LORA, "--rank 32 --lora_layers 0.attn1.to_q --use_8bit_adam"),
    "full": (FULL, SMALL_MODEL),
    "full_8bit_ema": (FULL, f"{SMALL_MODEL} --use_8bit_adam --use_ema"),
}

# ---- Release e3b3607: a world model, and the five edits of its docs/editing.md

WORLD_FLAGS = (
    "--pretrained_model_name_or_path base --dataset_name cache --max_train_steps 4 --checkpointing_steps 2"
    " --train_batch_size 2 --learning_rate 1e-2 --eval_fraction 0.3 --num_inference_steps 2 --mixed_precision no"
    " --compile off"
)
CACHE_FLAGS = "--dataset_name episodes --action_column action --extra_column mask --output_dir cache"
EDITS = ["A masked loss", "A trainable head", "LoRA+", "Another σ", "Another optimiser"]
# By name: the trainer, its flags, and the edit that is applied to it.
WORLD_RUNS = {
    "world": (LORA, "--rank 2", None),
    "full_world": (FULL, "--use_ema", None),
    **{edit: (LORA, "--rank 2" + " --uniform_sigma_prob 0.5" * ("σ" in edit), edit) for edit in EDITS},
    "full_head": (FULL, "", "A trainable head"),
}
FROZEN_COLUMNS = ("step", "lr", "loss", "grad_norm", "eval_loss", "eval_loss_shuffled_actions", "loss/sigma")


def make_base(miniature):
    """The miniature with b888e7b's small transformer, whose action MLPs are small too."""
    Path("base").mkdir()
    for part in miniature.iterdir():
        small = Path(__file__).parent / "release/b888e7b/small_model" / part.name
        Path("base", part.name).symlink_to(small if small.exists() else part)


def documented_edit(page, title):
    """The (old, new) texts of the diffs in a section of editing.md."""
    (section,) = [each for each in page.read_text().split("\n## ") if each.startswith(title)]
    diffs = [diff.splitlines(keepends=True) for diff in re.findall(r"```diff\n(.*?)```", section, re.DOTALL)]
    assert diffs
    return [tuple("".join(line[1:] for line in diff if line[0] != other) for other in "+-") for diff in diffs]


def edited(source, changes):
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def run_script(name, *flags, edit=None):
    """Today's script. `edit` names a section of the frozen editing.md, whose diffs make mine.py."""
    script = vars(importlib.import_module(name))
    if edit:
        source = (ROOT / f"{name}.py").read_text()
        Path("mine.py").write_text(edited(source, documented_edit(FROZEN_EDITS, edit)))
        script = runpy.run_path("mine.py")
    reset_accelerate()
    try:
        script["main"](script["parse_args"](words(*flags)))
    finally:
        reset_accelerate()


def move_to_here(run):
    """The fixtures were made in /fixtures, and a run records absolute paths."""
    for file in (Path(run, "run.args"), Path(run, "run.json"), Path(run, ".made-by-cosmos25/run.args")):
        file.write_text(file.read_text().replace("/fixtures", str(Path.cwd())))


def assert_has_losses(run, frozen):
    for key, values in frozen.items():
        torch.testing.assert_close(column(Path(run), key), values, rtol=1e-4, atol=0, msg=key)


# ---- Release 8cb0f3b: a world model with a state and a reward, and the seven edits of its docs/editing.md

ROBOT = "user/my_robot"  # as its docs name the dataset
ROBOT_CACHE_FLAGS = (
    f"--dataset_name {ROBOT} --action_column action --state_column state --reward_column reward"
    " --extra_column mask --aligned_column control --output_dir cache"
)
SIMULATOR_FLAGS = WORLD_FLAGS.replace("1e-2", "1e-3") + " --context_frames 5"
SEVEN_EDITS = [*EDITS, "A control video", "A σ for each frame"]
SIMULATOR_RUNS = {
    "world": (LORA, "--rank 2 --use_8bit_adam", None),
    "full_world": (FULL, "--use_ema", None),
    **{edit: (LORA, "--rank 2" + " --uniform_sigma_prob 0.5" * (edit == "Another σ"), edit) for edit in SEVEN_EDITS},
    "full_control": (FULL, "", "A control video"),
}
SIMULATOR_COLUMNS = (*FROZEN_COLUMNS, "loss/state", "loss/reward", "eval_loss/state", "eval_loss/reward")
CONTROLLED_VIDEO_FLAGS = (
    "--weights controlled --pretrained_model_name_or_path base --trainer mine.py --prompt Square."
    f" --extra control={ROBOT}/1.control.mp4 --num_inference_steps 3 --sampler stock"
)
