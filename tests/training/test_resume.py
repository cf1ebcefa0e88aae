"""No work is lost: kills, signals, damage, a full disk and losses that are not finite."""

import json
import math
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import accelerate
import datasets
import faults
import pytest
import torch
from packaging.version import Version
from runs import FSDP, FULL, LORA, ROOT, SHAPE, assert_identical, column, finish, history, start, train, weights
from safetensors.torch import load_file, save_file

import train_cosmos25_t2w_lora as trainer
from cosmos25 import InputError
from cosmos25.records.checkpoint_info import checkpoints_in
from cosmos25.training.checkpoints.integrity import checksums, load_verified

SHORT = "--max_train_steps 6 --checkpointing_steps 2 --rank 4 --lora_dropout 0.1"
LATEST = "--resume_from_checkpoint latest"


def checkpoints(run):
    return list(checkpoints_in(run))


@pytest.fixture(scope="module")
def unbroken(cache, tmp_path_factory):
    """Forked, like the runs that it is compared with, so on the CPU whatever the device under test."""
    finish(start(LORA, cache, run := tmp_path_factory.mktemp("unbroken") / "run", SHORT))
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [(LORA, "--lora_dropout 0.1"), (FULL, "--use_ema --use_8bit_adam")],
)
def test_twelve_kills_at_random_moments_change_nothing(cache, bucket_cache, tmp_path, name, flags):
    data, rng, steps = [cache, bucket_cache], random.Random(name), 40
    flags += f" --max_train_steps {steps} --gradient_accumulation_steps 2 --dataset_probs 1,2 --lr_scheduler cosine"
    flags += f" --checkpointing_steps 2 --checkpoints_total_limit 1 --eval_fraction 0.3 --eval_steps 8 {LATEST}"
    finish(start(name, data, reference := tmp_path / "unbroken", flags))
    run, died_saving = tmp_path / "killed", 0
    for kill in range(12):
        if kill % 2:
            processes = start(
                name, data, run, flags, prepare=partial(faults.kill_at_file_operation, rng.randint(1, 20))
            )
        else:
            processes = start(name, data, run, flags, prepare=partial(faults.kill_soon, rng.uniform(0, 1.5)))
        finish(processes, -signal.SIGKILL)
        died_saving += (run / ".saving").exists() or any(run.glob(".discarded-*"))
        assert all(load_verified(path) for path in checkpoints_in(run).values())
    assert died_saving >= 4 and 0 < max(checkpoints(run)) < steps
    finish(start(name, data, run, flags))
    assert_identical(run, reference)
    assert column(run, "eval_loss") and not list(run.glob(".[sd]*"))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_exits_for_a_requeue(cache, tmp_path, unbroken, number):
    finish(start(LORA, cache, run := tmp_path / "run", SHORT, prepare=partial(faults.signal_in_step, number, 4)), 75)
    assert checkpoints(run) == [2, 3]
    finish(start(LORA, cache, run, SHORT, LATEST))
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_a_signal_is_served_while_the_step_is_inside_one_call(cache, tmp_path, unbroken):
    finish(start(LORA, cache, run := tmp_path / "run", SHORT, prepare=partial(faults.signal_inside_a_long_call, 4)), 75)
    assert checkpoints(run) == [2, 3]
    finish(start(LORA, cache, run, SHORT, LATEST))
    assert_identical(run, unbroken)


def test_a_signal_is_served_while_the_main_thread_holds_a_lock(cache, tmp_path):
    run = tmp_path / "run"
    in_the_bar = partial(faults.signal_while_the_bar_is_drawn, run / "checkpoint-1")
    finish(start(LORA, cache, run, "--max_train_steps 1000", prepare=in_the_bar), 75)
    assert checkpoints(run) == [1]


@pytest.mark.slow
def test_a_signal_that_finds_the_average_in_only_one_shard_mixes_no_weights(cache, tmp_path):
    flags = "--max_train_steps 3 --use_ema --eval_fraction 0.2 --eval_steps 3 --max_eval_samples 2"
    options = {"ranks": 2, "environment": FSDP}
    finish(start(FULL, cache, unbroken := tmp_path / "unbroken", flags, **options))
    in_between = partial(faults.signal_before_rank_0_evaluates, 3)
    finish(start(FULL, cache, run := tmp_path / "run", flags, prepare=in_between, **options), 75)
    torch.testing.assert_close(weights(run / "checkpoint-3"), weights(unbroken / "checkpoint-3"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_signal_while_the_average_is_evaluated_saves_each_set_of_weights_as_itself(cache, tmp_path):
    flags = "--max_train_steps 4 --use_ema --eval_fraction 0.2 --eval_steps 3 --max_eval_samples 1"
    finish(start(FULL, cache, unbroken := tmp_path / "unbroken", flags))
    finish(start(FULL, cache, run := tmp_path / "run", flags, prepare=partial(faults.signal_in_evaluation, 3)), 75)
    assert checkpoints(run) == [3]
    finish(start(FULL, cache, run, flags, LATEST))
    assert_identical(run, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "environment"),
    [(LORA, "", None), (LORA, "--rank 3", FSDP), (FULL, "--use_ema --use_8bit_adam", FSDP)],
)
def test_a_signal_to_one_rank_saves_at_once_on_all(cache, tmp_path, name, flags, environment):
    options, flags = {"ranks": 2, "environment": environment}, f"--max_train_steps 5 {flags} {LATEST}"
    finish(start(name, cache, unbroken := tmp_path / "unbroken", flags, **options))
    in_step_4 = partial(faults.signal_in_step, signal.SIGTERM, 4)
    finish(start(name, cache, run := tmp_path / "run", flags, prepare=in_step_4, **options), 75)
    assert checkpoints(run) == [3]
    finish(start(name, cache, run, flags, **options))
    assert_identical(run, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("environment", [None, FSDP])
def test_a_signal_at_any_moment_leaves_the_ranks_at_one_step(cache, tmp_path, environment):
    options, rng = {"ranks": 2, "environment": environment}, random.Random(0)
    flags = "--max_train_steps 1000 --rank 2 --checkpointing_steps 3 --eval_fraction 0.2 --eval_steps 2"
    stopped = []
    for number in range(4):
        at_random = partial(faults.signal_after, rng.uniform(0, 1.5))
        finish(start(LORA, cache, run := tmp_path / f"run{number}", flags, prepare=at_random, **options), 75)
        stopped.append(run / f"checkpoint-{max(checkpoints(run))}")
        assert max(checkpoints(run)) == max(column(run, "step"))
    last = max(max(checkpoints(each.parent)) for each in stopped)
    every_step = f"--max_train_steps {last} --checkpointing_steps 1"
    finish(start(LORA, cache, unbroken := tmp_path / "unbroken", flags, every_step, **options))
    for checkpoint in stopped:
        torch.testing.assert_close(weights(checkpoint), weights(unbroken / checkpoint.name), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(Version(accelerate.__version__) < Version("1.16"), reason="its launcher passes no signal on")
def test_sigterm_to_the_launcher_in_a_long_step_saves_the_last_one(cache, tmp_path):
    slow_step = (
        '    if batch["step"][0] == 3:\n        print("in step 3", flush=True)\n        __import__("time").sleep(60)\n'
    )
    source = (ROOT / f"{LORA}.py").read_text().replace("    noisy = (1 - sigma)", f"{slow_step}    noisy = (1 - sigma)")
    (tmp_path / "mine.py").write_text(source)
    launch = [sys.executable, "-m", "accelerate.commands.launch", tmp_path / "mine.py", "--dataset_name", cache]
    launch += ["--max_train_steps=9", "--output_dir", tmp_path / "run"]
    with subprocess.Popen(launch, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": str(ROOT)}) as launcher:
        assert launcher.stdout.readline() == b"in step 3\n"
        launcher.terminate()
    assert checkpoints(tmp_path / "run") == [2] and load_verified(tmp_path / "run/checkpoint-2")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--checkpointing_minutes 120"])
def test_by_default_the_clock_keeps_one_checkpoint_fresh(cache, tmp_path, monkeypatch, flags):
    seen, loss = [], trainer.flow_matching_loss
    monkeypatch.setattr(
        trainer, "flow_matching_loss", lambda *given: seen.append(checkpoints(tmp_path)) or loss(*given)
    )
    monkeypatch.setattr("cosmos25.training.checkpoints.checkpointer.CLOCK_MINUTES", 0)
    monkeypatch.setattr("cosmos25.training.checkpoints.checkpointer.CLOCK_COST_SHARE", math.inf)
    train(LORA, cache, tmp_path, "--max_train_steps 6 --checkpointing_steps 3 --rank 1", flags)
    assert seen[-5:] == [[1], [2], [3], [3, 4], [3, 5]] and checkpoints(tmp_path) == [3, 6]


@pytest.mark.slow
def test_a_run_whose_checkpoints_do_not_fit_is_refused_with_a_limit_that_does(cache, tmp_path, monkeypatch):
    flags = "--max_train_steps 8 --checkpointing_steps 1"
    whole = train(FULL, cache, tmp_path / "whole", "--max_train_steps 1")
    size = sum(path.stat().st_size for path in (whole / "checkpoint-1").rglob("*") if path.is_file())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=int(3.5 * size)))
    with pytest.raises(InputError, match="--checkpoints_total_limit 2,"):
        train(FULL, cache, tmp_path / "run", flags)
    assert not (tmp_path / "run").exists()
    assert checkpoints(train(FULL, cache, tmp_path / "run", flags, "--checkpoints_total_limit 2")) == [7, 8]


@pytest.mark.slow
def test_a_hangup_does_not_stop_a_run_under_nohup(cache, tmp_path, unbroken):
    hang_up = partial(faults.signal_in_step, signal.SIGHUP, 3, inherited=signal.SIG_IGN, seconds=0.3)
    finish(start(LORA, cache, run := tmp_path / "run", SHORT, prepare=hang_up))
    assert_identical(run, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [faults.crash_in_step, faults.crash_while_loading_step, faults.exit_in_step, faults.crash_while_showing_step],
)
def test_an_error_saves_the_last_good_step_first(cache, tmp_path, unbroken, fault):
    finish(start(LORA, cache, run := tmp_path / "run", SHORT, prepare=partial(fault, 4)), 1)
    assert checkpoints(run) == [2, 3]
    finish(start(LORA, cache, run, SHORT, LATEST))
    assert_identical(run, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "environment"),
    [
        (faults.crash_in_step, None),
        (faults.crash_while_loading_step, FSDP),
        (partial(faults.crash_while_loading_step, kind=FileNotFoundError), FSDP),
    ],
)
def test_an_error_on_another_rank_saves_the_last_good_step_too(cache, tmp_path, fault, environment):
    options = {"ranks": 2, "environment": environment, "prepare": partial(fault, 4)}
    finish(start(LORA, cache, run := tmp_path / "run", SHORT, **options), 1)
    assert checkpoints(run) == [2, 3] and load_verified(run / "checkpoint-3")


@pytest.mark.slow
def test_a_run_that_applied_no_step_fails(cache, tmp_path, monkeypatch):
    loss = trainer.flow_matching_loss
    monkeypatch.setattr(trainer, "flow_matching_loss", lambda *inputs: torch.nan * loss(*inputs))
    for resume in ("", LATEST):
        with pytest.raises(InputError, match="no step of the run was finite"):
            train(LORA, cache, tmp_path, "--max_train_steps 2", resume)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.slow
def test_paged_state_is_loaded_into_paged_buffers(cache, tmp_path, monkeypatch, repeatable):
    """A CPU has no paged memory, so this follows the buffers that bitsandbytes would page."""
    from bitsandbytes.optim import AdamW8bit

    flags = "--max_train_steps 2 --checkpointing_steps 1 --use_paged_adam"
    whole, made, make = train(LORA, cache, tmp_path / "whole", flags), [], AdamW8bit.get_state_buffer

    def recording(optimizer, *arguments, **options):
        made.append((optimizer, make(optimizer, *arguments, **options)))
        return made[-1][1]

    monkeypatch.setattr(AdamW8bit, "get_state_buffer", recording)
    resumed = train(LORA, cache, tmp_path / "resumed", flags, "--resume_from_checkpoint", whole / "checkpoint-1")
    assert_identical(resumed, whole)
    in_use = {id(state[key]) for state in made[0][0].state.values() for key in ("state1", "state2")}
    assert in_use == {id(buffer) for _, buffer in made}


@pytest.mark.slow
def test_a_kill_during_the_last_videos_costs_no_training(cache, tmp_path, unbroken):
    flags = f"{SHORT} {LATEST} --validation_prompt ball --validation_steps 6 --num_inference_steps 1"
    finish(start(LORA, cache, run := tmp_path / "run", flags, prepare=faults.kill_in_later_videos), -signal.SIGKILL)
    assert checkpoints(run) == [2, 4, 6] and not (run / "validation" / "step-6").exists()
    finish(start(LORA, cache, run, flags))
    assert len(list(run.glob("validation/step-6/*.mp4"))) == 2
    assert_identical(run, unbroken)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("pytorch_lora_weights.safetensors", flip_a_bit),
        ("optimizer.pt", lambda path: path.unlink()),
        ("checkpoint.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(cache, tmp_path, unbroken, file, damage):
    run = shutil.copytree(unbroken, tmp_path / "run")
    damage(run / "checkpoint-6" / file)
    (log,) = finish(start(LORA, cache, run, SHORT, LATEST))
    assert "checkpoint-6 is damaged" in log and "Training steps 5 to 6" in log
    assert_identical(run, unbroken)


def test_when_all_checkpoints_are_damaged_the_run_does_not_start_over(cache, tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for path in run.glob("checkpoint-*/optimizer.pt"):
        flip_a_bit(path)
    with pytest.raises(InputError, match="no whole checkpoint"):
        train(LORA, cache, run, SHORT, LATEST)
    assert history(run) == history(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [20_000, 200_000], ids=["weights", "optimiser"])
def test_a_full_disk_loses_nothing(cache, tmp_path, unbroken, limit):
    flags, fill = f"{SHORT} --checkpoints_total_limit 1", partial(faults.fill_disk_in_step, 3, limit)
    (log,) = finish(start(LORA, cache, run := tmp_path / "run", flags, prepare=fill), 1)
    assert "disk is full" in log and "unexpected pos" not in log and "Traceback" not in log
    assert checkpoints(run) == [2] and not (run / ".saving").exists()
    finish(start(LORA, cache, run, flags, LATEST))
    assert checkpoints(run) == [6]
    assert_identical(run, unbroken)


def test_resuming_as_another_run_names_what_differs(cache, bucket_cache, tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for data, flags, message in [
        (bucket_cache, "", "clips was .8., is .7.; dataset_name was"),
        (cache, "--train_batch_size 2", "global_batch_size was 1, is 2"),
        (cache, "--learning_rate 0.5 --use_dora", "learning_rate was 0.001, is 0.5; use_dora was False"),
        (cache, "--max_train_steps 4", "past the run's end"),
    ]:
        with pytest.raises(InputError, match=message):
            train(LORA, data, run, SHORT, LATEST, flags)
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_a_run_is_lengthened_unless_its_schedule_ends_with_it(cache, tmp_path, unbroken):
    finish(start(LORA, cache, run := tmp_path / "run", SHORT, "--max_train_steps 3"))
    finish(start(LORA, cache, run, SHORT, LATEST, "--gradient_checkpointing none"))
    assert_identical(run, unbroken)
    train(LORA, cache, cosine := tmp_path / "cosine", SHORT, "--lr_scheduler cosine --max_train_steps 2")
    with pytest.raises(InputError, match="max_train_steps was 2, is 6"):
        train(LORA, cache, cosine, SHORT, "--lr_scheduler cosine", LATEST)


def test_a_checkpoint_is_a_versioned_adapter_without_the_base(cache, tmp_path, unbroken, load_pipeline):
    checkpoint = shutil.copytree(unbroken / "checkpoint-2", tmp_path / "checkpoint")
    assert all("lora_" in key for _, key in weights(checkpoint))
    (pipeline := load_pipeline()).load_lora_weights(checkpoint)
    assert pipeline.get_active_adapters()
    contents = json.loads((checkpoint / "checkpoint.json").read_text())
    (checkpoint / "checkpoint.json").write_text(json.dumps(contents | {"format_version": 2}))
    with pytest.raises(InputError, match="has format 2, not 1"):
        train(LORA, cache, tmp_path / "run", SHORT, "--resume_from_checkpoint", checkpoint)

    torch.save({0: random.Random()}, checkpoint / "optimizer.pt")
    contents["files"]["optimizer.pt"] = checksums(checkpoint)["optimizer.pt"]
    (checkpoint / "checkpoint.json").write_text(json.dumps(contents))
    with pytest.raises(pickle.UnpicklingError, match="Weights only"):
        train(LORA, cache, tmp_path / "run", SHORT, "--resume_from_checkpoint", checkpoint)


@pytest.fixture
def poisoned(cache, tmp_path):
    """A cache in which 00003.mp4 has values whose square overflows. A NaN would be found before step 1."""
    folder = shutil.copytree(cache, tmp_path / "poisoned")
    rows = datasets.load_dataset(str(folder), split="train")
    file = folder / next(row["latent_file"] for row in rows if row["source"] == "00003.mp4")
    save_file({"latents": load_file(file)["latents"] * 1e30}, file)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_that_is_not_finite_is_skipped_and_its_clip_named(poisoned, tmp_path, ranks):
    flags = f"--max_train_steps 8 --checkpointing_steps 1 --rank 4 --train_batch_size {2 // ranks}"
    logs = finish(start(LORA, poisoned, run := tmp_path / "run", flags, ranks=ranks))
    skipped = [line["step"] for line in history(run) if line["loss"] is None]
    assert len(
        skipped
    ) == 2 and f"Step {skipped[1]} is not applied: the loss is not finite on ['00003.mp4']" in "".join(logs)
    before, after = (weights(run / f"checkpoint-{step}") for step in (skipped[1] - 1, skipped[1]))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in weights(run).values())


def test_a_run_of_bad_gradients_stops_with_the_last_good_checkpoint_intact(cache, tmp_path, monkeypatch):
    loss = trainer.flow_matching_loss

    def diverging(model, batch, args):
        losses = loss(model, batch, args)
        if batch["step"] > 2:
            losses.register_hook(lambda gradient: gradient * torch.inf)
        return losses

    monkeypatch.setattr(trainer, "flow_matching_loss", diverging)
    with pytest.raises(InputError, match="5 steps in a row"):
        train(LORA, cache, run := tmp_path / "run", SHORT, "--max_train_steps 50 --checkpoints_total_limit 1")
    assert [norm is None for norm in column(run, "grad_norm")] == [False] * 2 + [True] * 5
    assert load_verified(run / "checkpoint-2")


def test_other_held_out_clips_are_noticed_under_a_cap(cache, tmp_path):
    flags = "--max_train_samples 2 --max_train_steps 1", LATEST
    train(LORA, cache, tmp_path / "run", *flags, "--eval_fraction 0.2")
    for fraction in (0, 0.6):
        with pytest.raises(InputError, match="held_out_clips was"):
            train(LORA, cache, tmp_path / "run", *flags, "--eval_fraction", fraction)


@pytest.mark.slow
def test_a_run_inside_its_dataset_does_not_learn_from_its_own_videos(clips, tmp_path):
    own = shutil.copytree(clips, tmp_path / "own")
    flags = "--default_caption thing --validation_prompt hi --num_inference_steps 1", SHAPE, LATEST
    for steps in (1, 2):
        run = train(LORA, own, own / "run", *flags, "--max_train_steps", steps)
    assert list(json.loads((run / "cache" / "manifest.json").read_text())["index"]) == ["train"]


def test_going_back_sets_later_checkpoints_aside(cache, tmp_path):
    run = train(LORA, cache, tmp_path / "run", "--max_train_steps 3 --checkpointing_steps 1")
    train(LORA, cache, run, "--max_train_steps 2 --resume_from_checkpoint checkpoint-1")
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]
    assert len(list(run.glob("abandoned-*/optimizer.pt"))) == 2


@pytest.mark.parametrize("file", ["optimizer.pt", "pytorch_lora_weights.safetensors"])
def test_damage_is_found_in_a_checkpoint_without_checksums(tmp_path, unbroken, file):
    checkpoint = shutil.copytree(unbroken / "checkpoint-2", tmp_path / "checkpoint")
    contents = json.loads((checkpoint / "checkpoint.json").read_text())
    del contents["files"]
    (checkpoint / "checkpoint.json").write_text(json.dumps(contents))
    assert load_verified(checkpoint)
    (checkpoint / file).write_bytes((checkpoint / file).read_bytes()[:-50])
    with pytest.raises(InputError, match="damaged"):
        load_verified(checkpoint)
