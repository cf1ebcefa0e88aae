"""The commands that made the fixtures of each release."""

import re
from pathlib import Path

LORA, FULL = "train_cosmos25_t2w_lora", "train_cosmos25_t2w"
SCRIPTS = [LORA, FULL, "preprocess", "generate", "export", "quickstart"]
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
