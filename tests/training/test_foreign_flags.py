"""Commands from other trainers, and misspelt flags."""

import importlib
import random
import re
import shlex

import pytest
import torch
from diffusers.optimization import get_scheduler
from runs import FULL, LORA, ROOT, reset_accelerate, words

from cosmos25 import InputError
from cosmos25.cli.parser import Parser
from cosmos25.model import shapes
from cosmos25.training import diffusers_flags
from cosmos25.training.schedules import schedule_for

PAGE = (ROOT / "docs" / "training.md").read_text()


def parse(*flags, script=LORA):
    return importlib.import_module(script).parse_args(words(*flags))


def refusal(*flags, script=LORA):
    with pytest.raises(InputError) as stop:
        parse(*flags, script=script)
    return str(stop.value)


@pytest.mark.slow
def test_the_cosmos_examples_command_trains_and_resumes(tmp_path, capsys):
    shapes.write_clips(tmp_path / "data" / "videos", 2, seed=0)
    (tmp_path / "data" / "metas").mkdir()
    for caption in (tmp_path / "data" / "videos").glob("*.txt"):
        caption.rename(tmp_path / "data" / "metas" / caption.name)
    output = tmp_path / "run"
    command = words(
        "--pretrained_model_name_or_path=miniature --revision diffusers/base/post-trained",
        [f"--train_data_dir={tmp_path / 'data'}", f"--output_dir={output}"],
        "--train_batch_size=1 --num_train_epochs=3 --checkpointing_epochs=2 --seed=0 --height 32 --width 32",
        "--allow_tf32 --gradient_checkpointing --lora_rank 4 --lora_alpha 4 --num_frames 9 --eval_fraction 0",
    )
    resuming = [f"@{output / 'run.args'}", "--max_train_steps=8", "--checkpointing_steps=7"]
    for flags, saved in [([*command, "--dry_run"], set()), (command, {4, 6}), (resuming, {4, 6, 7, 8})]:
        reset_accelerate()
        importlib.import_module(LORA).main(parse(flags))
        reset_accelerate()
        assert {path.name for path in output.glob("checkpoint-*")} == {f"checkpoint-{step}" for step in saved}
    assert "2 checkpoints of" in capsys.readouterr().out
    recorded = (output / "run.args").read_text()
    assert "--rank 4" in recorded and "--lora_rank" not in recorded and "--allow_tf32" not in recorded


def test_flags_that_mean_the_same_are_translated_and_named(cache, caplog):
    theirs = "--lora_rank=4 --allow_tf32 --cfg_dropout_prob 0.3 --local_rank -1 --dataloader_num_workers=2"
    args = parse(theirs, "--weight_decay 0.01 --train_data_dir", cache)
    ours = words("--rank=4 --cfg_dropout 0.3 --adam_weight_decay 0.01 --dataset_name", cache)
    assert args.words == ours and vars(args) == vars(parse(ours))
    assert "--lora_rank is read as --rank" in caplog.text and "--allow_tf32 is not needed" in caplog.text


def test_the_later_of_two_spellings_wins():
    assert parse("--rank 2 --lora_rank 4").rank == 4 and parse("--lora_rank 4 --rank 2").rank == 2


def test_argument_files_are_translated_and_values_are_not(tmp_path):
    (tmp_path / "theirs.args").write_text("--lora_rank 4 '--trigger_word=--lora_rank' --default_caption '--lr is low'")
    args = parse([f"@{tmp_path / 'theirs.args'}"])
    assert (args.rank, args.trigger_word, args.default_caption) == (4, "--lora_rank", "--lr is low")


def test_the_examples_raw_data_gets_the_examples_shape(clips, caplog):
    args = parse("--height 432 --width=768 --train_data_dir", clips)
    assert (args.num_frames, args.height, args.width) == (93, 432, 768)
    assert args.words[-2:] == ["--num_frames", "93"] and "the clips have --num_frames 93." in caplog.text
    assert parse("--dataset_name", clips).num_frames is None


def test_the_named_flags_give_the_examples_defaults(cache, caplog):
    parse("--train_data_dir", cache)
    (flags,) = re.findall(r"To train with those, add (.*)", caplog.text)
    args = parse(shlex.split(flags))
    assert args.conditional_frame_probs == [0, 0.5, 0.5] and args.adam_weight_decay == 0.001
    assert args.learning_rate == pytest.approx(2**-14.5, rel=1e-4)
    ours = schedule_for(args, 50, 1)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    (linear,) = get_scheduler("linear", optimizer, num_warmup_steps=1000, num_training_steps=100_000).lr_lambdas
    for step in (0, 1, 999, 1000, 30_000, 100_000, 200_000):  # The example scales Diffusers' line from 0.5 to 0.2.
        assert ours(step) == pytest.approx(0.5 * linear(step) if step < 1000 else 0.2 + 0.3 * linear(step))
    assert all(word in PAGE for word in shlex.split(flags))
    caplog.clear()
    parse(shlex.split(flags), "--train_data_dir", cache)
    assert "other defaults" not in caplog.text


def test_all_unknown_flags_are_named_at_once_and_no_value_is_shown():
    theirs = ["--hub_token", "--instance_prompt", "--use_ema"]
    message = refusal([word for flag in theirs for word in (flag, "hf_secret", f"{flag}=hf_secret")])
    assert [line.split(":")[0].strip() for line in message.splitlines()[1:]] == theirs
    assert "hf_secret" not in message
    assert "--lora_rank" in refusal("--lora_rank 4", script=FULL)


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("--learning-rate", "Did you mean --learning_rate?"),
        ("--batch_size", "Did you mean --train_batch_size?"),
        ("--Num-Frames", "Did you mean --num_frames?"),
        ("--epochs", "Did you mean --num_train_epochs"),
        ("--banana", "--help lists the flags"),
    ],
)
def test_a_misspelt_flag(typed, hint):
    assert f"{typed}: {hint}" in refusal(typed, "1")


def test_a_missing_letter_is_found_in_any_long_flag():
    rng = random.Random(0)
    ours = [f"--{name}" for name in vars(parse()) if len(name) > 8]
    places = {flag: rng.randrange(2, len(flag) - 1) for flag in ours}
    typos = {flag[:place] + flag[place + 1 :]: flag for flag, place in places.items()}
    assert refusal(list(typos)).splitlines()[1:] == [f"  {typo}: Did you mean {flag}?" for typo, flag in typos.items()]


def test_a_trainers_own_flag_wins_over_the_table(caplog):
    trainer = importlib.import_module(LORA)
    parser = trainer.make_parser(1e-4)
    for flag in ("--optimizer", "--weight_decay", "--train_data_dir", "--allow_tf32"):
        parser.add_argument(flag)
    typed = words("--optimizer lion --weight_decay 3 --train_data_dir mine --allow_tf32 yes")
    args = parser.parse(typed)
    assert (args.optimizer, args.weight_decay, args.adam_weight_decay, args.allow_tf32) == ("lion", "3", 1e-4, "yes")
    assert args.words == typed and args.dataset_name == [] and not caplog.text


def test_only_the_first_rank_logs(monkeypatch, caplog):
    monkeypatch.setenv("RANK", "1")
    assert diffusers_flags.translate(["--allow_tf32"], own_flags=[]) == [] and not caplog.text


def test_another_script_takes_abbreviations_and_suggests_its_own_flags():
    parser = Parser("A script.")
    parser.add_argument("--dataset_name", required=True)
    assert parser.parse(["--dataset", "abbreviated"]).dataset_name == "abbreviated"
    with pytest.raises(InputError, match=r"(?s)mean --dataset_name\?.*--max_iter"):
        parser.parse(words("--datset_name x --max_iter 3"))
    with pytest.raises(SystemExit, match="^0$"):
        parser.parse(["--banana", "--help"])
