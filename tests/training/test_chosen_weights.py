"""Which weights a run's name stands for."""

import json
import shutil

import pytest
import torch
from results.runs import generate
from runs import FULL, LORA, snapshot, train, weights, words
from safetensors.torch import load_file, save_file

import export
import train_cosmos25_t2w_lora as trainer
from cosmos25 import InputError
from cosmos25.model.files import MINIATURE_DIR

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


@pytest.mark.slow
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


@pytest.mark.slow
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


def push(name, *flags):
    export.main(export.parse_args(words("--weights", name, "--push_to_hub", *flags)))


def headline(repo):
    return (repo.folder / "README.md").read_text().partition("when you generate.")[2].partition("```")[0]


def test_a_run_that_collapsed_pushes_its_best_step_and_says_so(with_losses, hub, caplog):
    run = with_losses([1.0, 0.3, 0.4, 2.0], "--push_to_hub --hub_push_checkpoints")
    repo = hub.repos["model", "tester/run"]
    torch.testing.assert_close(weights(repo.folder), weights(run / "checkpoint-1"))
    for text in (headline(repo), caplog.text, (run / "report.html").read_text()):
        assert "at step 1 is 0.3000: 70.0% below" in text and "2.0000 at step 3" in text
    assert {file.partition("/")[0] for file in repo.files() if "/" in file} == {"checkpoint-1", "checkpoint-2"}


def test_the_headline_is_of_the_last_step_where_that_is_what_is_pushed(with_losses, hub):
    with_losses([1.0, 0.3, 0.9], "--push_to_hub")
    said = headline(hub.repos["model", "tester/run"])
    assert "10.0% below" in said and "70" not in said and "worse" not in said


def test_clearly_worse_weights_are_pushed_only_by_their_own_name(with_losses, tmp_path, hub):
    with pytest.raises(InputError, match="nothing is pushed"):
        with_losses([1.0, 3.0, 2.0], "--push_to_hub")
    repo = hub.repos["model", "tester/run"]
    with pytest.raises(InputError, match="checkpoint-2"):
        push(tmp_path / "run")
    assert not repo.files()
    push(tmp_path / "run/checkpoint-2")
    assert "clearly worse" in headline(repo)


@pytest.mark.slow
def test_weights_that_were_stopped_before_an_evaluation_are_pushed_only_by_their_own_name(
    with_losses, tmp_path, hub, monkeypatch
):
    with interrupt_before(4, monkeypatch):
        with_losses([1.0, 0.5, 0.5, 3.0, 3.0], "--eval_steps 2")
    with pytest.raises(InputError, match="not been compared.*checkpoint-3"):
        push(tmp_path / "run")
    push(tmp_path / "run/checkpoint-3")
    assert headline(hub.repos["model", "tester/run"]).strip().startswith("Step 3 itself has not been measured.")


@pytest.mark.slow
@pytest.mark.parametrize(("last", "step"), [(4.2, 3), (4.6, 2)])
def test_a_collapse_is_noticed_after_a_change_in_what_is_measured(with_losses, tmp_path, last, step):
    """The change doubles step 1's loss, so the base model's is taken to be 4."""
    with_losses([2.0, 0.5])
    change = "--resume_from_checkpoint latest --resume_with_changes --conditional_frame_probs 0,1,0"
    with_losses([0.0, 1.0, 0.9], change)
    assert step_of(with_losses([0.0, 0.0, 0.0, last], change), tmp_path) == step


@pytest.mark.slow
def test_an_export_does_not_replace_the_runs_published_weights(cache, tmp_path, hub):
    run = train(FULL, cache, tmp_path / "run", "--max_train_steps 1 --push_to_hub")
    published = hub.repos["model", "tester/run"].files()
    with pytest.raises(InputError, match="another kind of weights"):
        push(run, "--format nvidia")
    assert hub.repos["model", "tester/run"].files() == published


@pytest.mark.parametrize("conversion", ["", "--format diffusers"])
def test_any_checkpoint_is_pushed_with_its_own_card_and_the_run_stays(with_losses, hub, conversion):
    run = with_losses([1.0, 0.8, 0.5])
    before = snapshot(run)
    push(run / "checkpoint-1", "--hub_model_id tester/early --hub_public", conversion)
    repo = hub.repos["model", "tester/early"]
    assert repo.files() == ["Notice", "README.md", "pytorch_lora_weights.safetensors", "training_info.json"]
    torch.testing.assert_close(weights(repo.folder), weights(run / "checkpoint-1"))
    assert "20.0% below" in headline(repo) and not repo.private and snapshot(run) == before


def test_an_edited_card_is_pushed_only_with_the_weights_that_it_describes(with_losses, hub, caplog):
    run = with_losses([1.0, 0.8])
    card = run / "README.md"
    card.write_text(card.read_text() + "For towels.")
    push(run, "--hub_model_id tester/first")
    assert (hub.repos["model", "tester/first"].folder / "README.md").read_text() == card.read_text()

    with_losses([1.0, 0.8, 0.9], "--resume_from_checkpoint latest")
    push(run, "--hub_model_id tester/second")
    assert "10.0% below" in headline(hub.repos["model", "tester/second"])
    assert "README.md is not pushed" in caplog.text and card.read_text().endswith("For towels.")

    (run / "README.new.md").replace(card)
    card.write_text(card.read_text() + "For shirts.")
    push(run, "--hub_model_id tester/second")
    assert (hub.repos["model", "tester/second"].folder / "README.md").read_text() == card.read_text()


def test_a_merge_is_pushed_and_loads_by_its_id(with_losses, tmp_path, hub):
    run = with_losses([1.0, 0.8])
    push(run, "--format merged --output_dir", tmp_path / "merged")
    torch.testing.assert_close(
        weights(exported("tester/merged", tmp_path / "again", "merged")), weights(tmp_path / "merged")
    )


@pytest.mark.slow
def test_a_base_that_has_changed_under_its_name_is_refused_unless_it_is_named(cache, tmp_path):
    base = shutil.copytree(MINIATURE_DIR, tmp_path / "base")
    run = train(LORA, cache, tmp_path / "run", "--max_train_steps 1 --pretrained_model_name_or_path", base)
    file = base / "transformer/diffusion_pytorch_model.safetensors"
    save_file({key: 0.9 * tensor for key, tensor in load_file(file).items()}, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)
    for use in (
        lambda *flags: generate(tmp_path / "videos", "--weights", run, "--prompt", "A ball.", *flags),
        lambda *flags: export.main(
            export.parse_args(words("--weights", run, "--format merged --output_dir", tmp_path / "out", *flags))
        ),
    ):
        with pytest.raises(InputError, match="--pretrained_model_name_or_path"):
            use()
        use("--pretrained_model_name_or_path", base)
