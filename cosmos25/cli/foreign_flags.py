"""Flags that a script does not have: other trainers', and misspelt ones. docs/switching.md shows the same table."""

import argparse
import difflib
import logging
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from cosmos25.errors import fail

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    theirs: str  # flags, with spaces between
    ours: str | None
    note: str = ""
    is_accepted: bool = False  # The trainers read it as `ours`, or do without it.

    @property
    def advice(self) -> str:
        return " ".join(filter(None, [self.ours and f"Use {self.ours}.", self.note]))


TABLE = {
    "Diffusers' Cosmos example": [
        Row("--train_data_dir", "--dataset_name", is_accepted=True),
        Row("--lora_rank", "--rank", "Only the LoRA trainer has it.", is_accepted=True),
        Row("--cfg_dropout_prob", "--cfg_dropout", is_accepted=True),
        Row("--weight_decay", "--adam_weight_decay", is_accepted=True),
        Row("--allow_tf32", None, "TF32 speeds up fp32, and on a GPU the step computes in bf16.", is_accepted=True),
        Row("--dataloader_num_workers", None, "Clips are encoded once, and read ahead of the step.", is_accepted=True),
        Row("--local_rank", None, "The launcher tells each process its rank.", is_accepted=True),
        Row(
            "--conditional_frames_probs",
            "--conditional_frame_probs",
            "It takes the shares of 0, 1 and 2 clean frames, so the example's default is 0,0.5,0.5.",
        ),
        Row(
            "--scheduler_warm_up_steps --num_training_steps --scheduler_f_max --scheduler_f_min",
            "--lr_scheduler",
            "Name lambda_linear, and set warm_up_steps, cycle_lengths, f_max and f_min in --lr_scheduler_kwargs.",
        ),
        Row("--do_final_eval", "--validation_prompt", "Its videos are made during the run and at its end."),
        Row("--hub_token", None, "Run `hf auth login` or set HF_TOKEN, since a run records its flags."),
        Row("--cache_dir", None, "Set HF_HOME to choose where downloads go."),
        Row("--variant", "--revision", "Cosmos has no variants, and its checkpoints are revisions."),
        Row("--logging_dir --tracker_name", "--report_to", "Logs lie in --output_dir, which also names the run."),
    ],
    "The Cosmos example's evaluation script, for generate.py": [
        Row("--model_id", "--pretrained_model_name_or_path"),
        Row("--lora_dir", "--weights", "To train on from an adapter, the LoRA trainer has --init_lora."),
        Row("--num_output_frames", "--num_frames"),
        Row("--num_steps", "--num_inference_steps"),
    ],
    "Diffusers' CogVideoX and Flux examples": [
        Row("--instance_data_root --instance_data_dir", "--dataset_name"),
        Row("--image_column", "--video_column", "A still image becomes a clip of one frame."),
        Row("--cond_image_column", "--extra_column", "The images reach the batch, for an edited trainer to use."),
        Row("--id_token", "--trigger_word"),
        Row("--instance_prompt", "--default_caption", "Clips that have a caption of their own keep it."),
        Row("--resolution", "--height", "Give --width too."),
        Row("--max_num_frames", "--num_frames", "Videos that are shorter are skipped."),
        Row("--aspect_ratio_buckets --use_aspect_ratio_buckets", "--buckets", "It is a flag of preprocess.py."),
        Row("--skip_frames_start --skip_frames_end", None, "Give the dataset start_frame and end_frame columns."),
        Row(
            "--video_reshape_mode --center_crop --random_flip --image_interpolation_mode",
            None,
            "Frames are always scaled (bicubic) and cropped at the centre, and never flipped.",
        ),
        Row("--repeats", "--num_train_epochs"),
        Row("--cache_latents --vae_encode_mode", None, "The VAE's mean is always cached."),
        Row("--enable_tiling --enable_slicing", "--vae_tiling"),
        Row("--offload --remote_text_encoder --fsdp_text_encoder", None, "No encoder is on the GPU during a step."),
        Row("--max_sequence_length --text_encoder_out_layers", None, "The model fixes how its 512 tokens are encoded."),
        Row(
            "--train_text_encoder --text_encoder_lr --adam_weight_decay_text_encoder",
            None,
            "The text encoder stays frozen. With --raw_text, its projection can be trained.",
        ),
        Row(
            "--with_prior_preservation --class_data_dir --class_prompt --num_class_images --prior_loss_weight"
            " --prior_generation_precision --sample_batch_size",
            "--dataset_probs",
            "There is no prior loss: blend in clips of the class as a second --dataset_name.",
        ),
        Row(
            "--weighting_scheme --logit_mean --logit_std --mode_scale",
            "--flow_shift",
            "Sigma is a shifted logit-normal, and the loss is unweighted. For another choice, edit draw_sigma.",
        ),
        Row("--noised_image_dropout", "--conditional_frame_probs", "Its first share is of clips with no clean frame."),
        Row(
            "--optimizer --prodigy_beta3 --prodigy_decouple --prodigy_use_bias_correction --prodigy_safeguard_warmup",
            None,
            "The optimiser is AdamW. For another, edit make_optimizer, as docs/editing.md shows.",
        ),
        Row("--scale_lr", "--learning_rate", "It is never scaled by the batch size, so multiply it yourself."),
        Row("--lr_num_cycles --lr_power", "--lr_scheduler_kwargs", "Set num_cycles or power in it."),
        Row("--bnb_quantization_config_path --do_fp8_training", "--float8_base", "It saves memory, not time."),
        Row("--upcast_before_saving", None, "What is trained is always saved in fp32."),
        Row("--validation_epochs", "--validation_steps", "It counts optimiser steps."),
        Row(
            "--validation_prompt_separator --num_validation_videos --num_validation_images --final_validation_prompt",
            "--validation_prompt",
            "Repeat the flag for each video.",
        ),
        Row("--validation_images --validation_image", "--validation_file", "Each entry can name its first frame."),
        Row("--skip_final_inference", None, "Videos are made only of validation prompts and episodes."),
        Row("--use_dynamic_cfg", "--guidance_scale", "Guidance is constant, as in NVIDIA's sampler."),
        Row("--nccl_timeout", None, "Processes wait two hours for each other."),
        Row("--enable_npu_flash_attention", None, "PyTorch chooses the attention kernel, and NPUs are not supported."),
    ],
    "FastVideo's flags and NVIDIA's config keys": [
        Row("--data_path --dataset_dir", "--dataset_name", "Name the videos, and not FastVideo's Parquet cache."),
        Row("--num_height", "--height"),
        Row("--num_width", "--width"),
        Row("--video_size", "--height", "Give --width too."),
        Row("--lora_target_modules", "--lora_layers", "It takes Diffusers' names of the layers."),
        Row("--max_iter", "--max_train_steps"),
        Row("--lr", "--learning_rate"),
        Row("--training_cfg_rate", "--cfg_dropout"),
        Row("--training_state_checkpointing_steps --save_iter", "--checkpointing_steps"),
        Row("--sp_size", "--context_parallel_size"),
        Row("--validation_dataset_file", "--validation_file"),
        Row("--validation_sampling_steps", "--num_inference_steps"),
    ],
    "The other trainer": [
        Row(
            "--rank --lora_alpha --lora_layers --lora_dropout --use_dora --use_rslora --init_lora --float8_base",
            None,
            "Only the LoRA trainer, train_cosmos25_t2w_lora.py, has it.",
        ),
        Row("--use_ema --ema_rate --ema_on_host", None, "Only the full trainer, train_cosmos25_t2w.py, has it."),
    ],
}
ROWS = {flag: row for rows in TABLE.values() for row in rows for flag in row.theirs.split()}
EXAMPLE_SHAPE = {"--height": "704", "--width": "1280", "--num_frames": "93"}
EXAMPLE_DEFAULTS = {
    "--conditional_frame_probs": "0,0.5,0.5",
    "--learning_rate": "4.316e-5",
    "--adam_weight_decay": "0.001",
    "--lr_scheduler": "lambda_linear --lr_scheduler_kwargs"
    """ '{"warm_up_steps": 1000, "cycle_lengths": 100000, "f_start": 0, "f_max": 0.5, "f_min": 0.2}'""",
}


def flags_in(words: Sequence[str]) -> list[str]:
    """Without their values, which may be secret."""
    names = (word.partition("=")[0] for word in words)
    return [name for name in dict.fromkeys(names) if re.fullmatch(r"--[A-Za-z][\w.-]*", name)]


def in_our_words(parser: argparse.ArgumentParser, words: Sequence[str]) -> list[str]:
    """A trainer's command with the accepted flags translated. Any other that the trainer lacks ends the script."""
    known = parser._option_string_actions
    accepted = {flag: ROWS[flag] for flag in flags_in(words) if flag in ROWS and flag not in known}
    accepted = {flag: row for flag, row in accepted.items() if row.is_accepted and row.ours in (None, *known)}
    translated = []
    is_dropped = False
    for word in words:
        flag, equals, value = word.partition("=")
        if row := accepted.get(flag):
            translated += [row.ours + equals + value] if row.ours else []
        elif not is_dropped or word.startswith("--"):
            translated.append(word)
        is_dropped = bool(row and not row.ours and not equals)  # Its value goes with it.
    refuse_unknown(parser, translated, ROWS)
    for flag, row in accepted.items():
        say(f"{flag} is read as {row.ours}." if row.ours else f"{flag} is not needed. {row.note}")
    return translated


def example_shape(words: Sequence[str]) -> list[str]:
    """The Cosmos example's commands rely on its default shape, and the trainers have none."""
    typed = flags_in(words)
    added = [word for flag, size in EXAMPLE_SHAPE.items() if flag not in typed for word in (flag, size)]
    if added:
        say(f"As in Diffusers' example, the clips have {' '.join(added)}.")
    return added


def warn_of_example_defaults(words: Sequence[str]) -> None:
    typed = flags_in(words)
    if theirs := [f"{flag} {value}" for flag, value in EXAMPLE_DEFAULTS.items() if flag not in typed]:
        say(f"Diffusers' example has other defaults. To train with those, add {' '.join(theirs)}")


def say(line: str) -> None:
    if os.getenv("RANK", "0") == "0":
        logger.warning(line)


def explain_unknown_flags(parser: argparse.ArgumentParser) -> None:
    """Make any script's `parse_args` give hints. Of the table, only the rows that lead to one of its flags apply."""
    parse_args = parser.parse_args

    def parse_with_hints(args: Any = None, namespace: Any = None) -> Any:
        rows = {flag: row for flag, row in ROWS.items() if row.ours in parser._option_string_actions}
        refuse_unknown(parser, sys.argv[1:] if args is None else args, rows)
        return parse_args(args, namespace)

    parser.parse_args = parse_with_hints  # type: ignore[method-assign]


def refuse_unknown(parser: argparse.ArgumentParser, words: Sequence[str], rows: Mapping[str, Row]) -> None:
    """A pasted command has several such flags, so all are named at once, each with its way out."""
    known = parser._option_string_actions
    unknown = [flag for flag in flags_in(words) if flag not in known]
    if parser.allow_abbrev:
        unknown = [flag for flag in unknown if not any(ours.startswith(flag) for ours in known)]
    if unknown and not {"-h", "--help"} & set(words):
        lines = "".join(f"\n  {flag}: {advice_for(flag, known, rows)}" for flag in unknown)
        fail(f"this script does not have {'these flags' if len(unknown) > 1 else 'this flag'}:{lines}")


def advice_for(flag: str, known: Collection[str], rows: Mapping[str, Row]) -> str:
    name = flag.removeprefix("--").replace("-", "_").lower()
    if f"--{name}" in rows and f"--{name}" not in known:
        return rows[f"--{name}"].advice
    meanings = {theirs: str(row.ours) for theirs, row in rows.items() if row.ours in known}
    meanings |= {ours: ours for ours in known}
    by_name = {spelling.lstrip("-"): ours for spelling, ours in meanings.items()}
    guesses = [by_name[each] for each in difflib.get_close_matches(name, by_name, n=1, cutoff=0.75)]
    if guesses := guesses or [ours for ours in known if name in ours]:
        return f"Did you mean {' or '.join(guesses[:3])}?"
    return "--help lists the flags, and docs/switching.md those of other trainers."
