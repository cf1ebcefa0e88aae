"""Which weights a run's name stands for."""

import json
import shutil

import pytest
import torch
from runs import FULL, LORA, train, weights, words

import export
import train_cosmos25_t2w_lora as trainer
from cosmos25 import InputError

EVERY_STEP = "--rank 2 --eval_fraction 0.2 --max_eval_samples 1 --eval_steps 1 --checkpointing_steps 1"


@pytest.fixture
def with_losses(cache, tmp_path, monkeypatch):
    """Train a run whose held-out losses, from step 0 on, are these."""
    real = trainer.flow_matching_loss

    def run(losses, *flags):
        def scripted(model, batch, args):
            return real(model, batch, args) if torch.is_grad_enabled() else torch.tensor(losses)[batch["step"]]

        monkeypatch.setattr(trainer, "flow_matching_loss", scripted)
        return train(LORA, cache, tmp_path / "run", EVERY_STEP, "--max_train_steps", len(losses) - 1, *flags)

    return run


def exported(name, folder, kind="diffusers"):
    shutil.rmtree(folder, ignore_errors=True)
    export.main(export.parse_args(words("--weights", name, "--format", kind, "--output_dir", folder)))
    return folder


def step_of(name, tmp_path):
    """The checkpoint whose tensors the name stands for."""
    ours = weights(exported(name, tmp_path / "exported"))
    run = name.parent if name.name == "best" else name
    alike = [each for each in run.glob("checkpoint-*") if all(map(torch.equal, ours.values(), weights(each).values()))]
    (checkpoint,) = alike
    return int(checkpoint.name.partition("-")[2])


@pytest.mark.parametrize(
    ("losses", "step", "best"),
    [
        ([1.0, 0.3, 0.5, 0.9], 3, 1),
        ([1.0, 0.5, 0.3, 2.0], 2, 2),
        ([1.0, 0.3, 0.5, torch.nan], 1, 1),
        ([1.0, 1.05], 1, 1),
    ],
)
def test_a_run_is_its_last_step_unless_that_is_clearly_worse_than_the_base(with_losses, tmp_path, losses, step, best):
    run = with_losses(losses)
    assert (step_of(run, tmp_path), step_of(run / "best", tmp_path)) == (step, best)
    torch.testing.assert_close(weights(run), weights(run / f"checkpoint-{step}"), rtol=0, atol=0)
    assert json.loads((run / "training_info.json").read_text())["step"] == step


def test_a_run_that_only_got_worse_has_no_best(with_losses, tmp_path):
    run = with_losses([1.0, 3.0, 2.0])
    with pytest.raises(InputError, match="no best step"):
        exported(run / "best", tmp_path / "exported")
    assert not (run / "best.json").exists()


def interrupt_before(step, monkeypatch):
    load = trainer.load_sample

    def failing(cache, row, rng, args):
        if row["step"] == step and "sigma" not in row and row["index"]:
            raise InputError("preempted")
        return load(cache, row, rng, args)

    monkeypatch.setattr(trainer, "load_sample", failing)
    return pytest.raises(InputError, match="preempted")


@pytest.mark.parametrize("stop", [3, 4])
def test_after_a_rollback_a_run_is_never_its_abandoned_weights(cache, tmp_path, monkeypatch, stop):
    run = train(LORA, cache, tmp_path / "run", EVERY_STEP, "--max_train_steps 3")
    abandoned = weights(run)
    changed = "--max_train_steps 5 --learning_rate 1e-4 --resume_with_changes --resume_from_checkpoint checkpoint-1"
    with interrupt_before(stop, monkeypatch):
        train(LORA, cache, run, EVERY_STEP, changed)
    assert step_of(run, tmp_path) == stop - 1
    (kept,) = run.glob("abandoned-*-weights-3")
    torch.testing.assert_close(weights(kept), abandoned, rtol=0, atol=0)


def test_a_lengthened_run_is_its_newest_checkpoint(cache, tmp_path, monkeypatch):
    run = train(LORA, cache, tmp_path / "run", EVERY_STEP, "--max_train_steps 1")
    with interrupt_before(4, monkeypatch):
        train(LORA, cache, run, EVERY_STEP, "--max_train_steps 5 --resume_from_checkpoint latest")
    assert step_of(run, tmp_path) == 3


def test_a_run_with_an_ema_is_the_average_that_was_evaluated(cache, tmp_path):
    flags = "--use_ema --max_train_steps 3 --learning_rate 1e-5 --eval_fraction 0.2 --max_eval_samples 1"
    run = train(FULL, cache, tmp_path / "run", flags)
    average = weights(run / "ema")
    last = {key: tensor for key, tensor in weights(run).items() if key in average}
    for name, expected in {run: average, run / "best": average, run / "transformer": last}.items():
        torch.testing.assert_close(weights(exported(name, tmp_path / "out", "merged")), expected, rtol=0, atol=0)
    assert not all(map(torch.equal, average.values(), last.values()))
