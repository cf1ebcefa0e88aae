"""The edits of docs/editing.md, applied to the real trainers, and the other promises of that page."""

import importlib
import json
import shutil
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from frozen import documented_edit
from results.runs import generate
from runs import (
    FSDP,
    FULL,
    LORA,
    ROOT,
    SHAPE,
    assert_equivalent,
    assert_identical,
    column,
    finish,
    metrics,
    start,
    train,
    weights,
    words,
)
from safetensors.torch import load_file

import export
from cosmos25 import InputError
from cosmos25.model.files import MINIATURE_DIR

BOTH = pytest.mark.parametrize("name", [LORA, FULL])
TWO_STEPS = "--max_train_steps 2 --checkpointing_steps 1"
HEAD, GROUPS = "A trainable head", "LoRA+"
ATTACH = 'They are trained, saved and resumed with it."""\n'
ADAMW = "torch.optim.AdamW(parameters, fused=True, **options)"
LOSS = "    return error.square().mean(dim=(1, 2, 3, 4))\n"


def documented(title):
    return documented_edit(ROOT / "docs/editing.md", title)


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Write an edited copy of a trainer, and return its module's name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, *changes):
        source = (ROOT / f"{name}.py").read_text()
        for old, new in changes:
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        module = f"edited_{len(list(tmp_path.glob('edited_*.py')))}"
        (tmp_path / f"{module}.py").write_text(source)
        importlib.invalidate_caches()
        monkeypatch.delitem(sys.modules, module, raising=False)
        return module

    return write


def assert_resumes_exactly(name, data, run, *flags):
    resumed = train(name, data, run.with_name("resumed"), *flags, "--resume_from_checkpoint", run / "checkpoint-1")
    assert_identical(resumed, run)


@pytest.mark.slow
def test_a_masked_loss(edit, clips, cache, tmp_path):
    masked = shutil.copytree(clips, tmp_path / "clips")
    for video in masked.glob("*.mp4"):
        np.save(video.with_suffix(".mask.npy"), np.tile(np.arange(32) < 16, (32, 1)))
    flags = "--max_train_steps 1 --eval_fraction 0.3"
    run = train(edit(LORA, *documented("A masked loss")), masked, tmp_path / "run", SHAPE, flags, "--extra_column mask")
    left_half = (LOSS, "    return error[..., :2].square().mean(dim=(1, 2, 3, 4)) / 2\n")
    assert_equivalent(run, train(edit(LORA, left_half), cache, tmp_path / "by hand", flags))


@pytest.mark.slow
@BOTH
def test_an_added_head_is_trained_logged_saved_and_resumed(edit, cache, tmp_path, name, repeatable):
    mine = edit(name, *documented(HEAD))
    flags = TWO_STEPS, ["--pretrained_model_name_or_path", MINIATURE_DIR], "--eval_fraction 0.3"
    run = train(mine, cache, tmp_path / "run", *flags)
    for prefix in ["loss", "eval_loss"]:
        terms = np.array([column(run, f"{prefix}/flow"), column(run, f"{prefix}/sigma")])
        assert (terms > 0).all() and terms.sum(axis=0) == pytest.approx(column(run, prefix), rel=1e-5)
    first, last = (load_file(run / folder / "extra_weights.safetensors") for folder in ("checkpoint-1", "."))
    assert set(last) == {"sigma_head.weight", "sigma_head.bias"}
    assert not torch.equal(first["sigma_head.weight"], last["sigma_head.weight"])
    assert_resumes_exactly(mine, cache, run, *flags)


def test_the_stock_pipeline_loads_an_adapter_that_has_extra_weights_beside_it(edit, cache, tmp_path, load_pipeline):
    run = train(edit(LORA, *documented(HEAD)), cache, tmp_path / "run", "--max_train_steps 1")
    (pipeline := load_pipeline()).load_lora_weights(run)
    assert pipeline.get_active_adapters() and "does not load `extra_weights" in (run / "README.md").read_text()


@pytest.mark.slow
def test_two_groups_follow_the_schedule_from_their_own_learning_rates(edit, cache, tmp_path, repeatable):
    mine = edit(LORA, *documented(GROUPS))
    flags = TWO_STEPS, "--lr_scheduler warmup_lambda --lr_warmup_steps 4 --adam_weight_decay 0"
    run = train(mine, cache, tmp_path / "run", *flags)
    # Adam's first step moves each weight by the learning rate, and lora_B starts at zero.
    moved = max(tensor.abs().max() for (_, key), tensor in weights(run / "checkpoint-1").items() if "lora_B" in key)
    assert moved == pytest.approx(16 * 1e-3 / 4, rel=1e-3) and column(run, "lr") == [1e-3 / 4, 2e-3 / 4]
    assert_resumes_exactly(mine, cache, run, *flags)
    with pytest.raises(InputError, match="or other groups"):
        train(LORA, cache, run, *flags, "--resume_from_checkpoint checkpoint-1")


@pytest.mark.slow
def test_another_sigma_with_its_own_flag(edit, cache, tmp_path):
    by_sigma_and_step = (LOSS, '    return batch["sigma"] + 10 * batch["step"] + 1e-9 * error.mean()\n')
    mine = edit(LORA, *documented("Another σ"), by_sigma_and_step)
    flags = "--max_train_steps 1 --train_batch_size 64 --rank 1"
    default = train(mine, cache, tmp_path / "default", flags)
    uniform = train(mine, cache, tmp_path / "uniform", flags, "--uniform_sigma_prob 1")
    assert column(default, "loss") == pytest.approx([10.8], abs=0.06)
    assert column(uniform, "loss") == pytest.approx([10.5], abs=0.1)
    assert json.loads((default / "run.json").read_text())["flags"]["uniform_sigma_prob"] == 0


def test_the_held_out_loss_sets_sigma_before_anything_is_derived_from_it(edit, cache, tmp_path):
    derived = ('        "latents": latents,\n', '        "latents": latents,\n        "twice": 2 * sigma,\n')
    mine = edit(LORA, derived, (LOSS, '    return batch["twice"].float() + 1e-9 * error.mean()\n'))
    first = metrics(train(mine, cache, tmp_path / "run", "--max_train_steps 1 --eval_fraction 0.3"))[0]
    assert [first[f"eval_loss_by_sigma/{sigma}"] for sigma in (0.3, 0.95)] == pytest.approx([0.6, 1.9])


def test_another_optimiser(edit, cache, tmp_path, repeatable):
    mine = edit(FULL, *documented("Another optimiser"))
    run = train(mine, cache, tmp_path / "run", TWO_STEPS)
    momentum = torch.load(run / "checkpoint-1/optimizer.pt", map_location="cpu")[0]["momentum_buffer"]
    file, key = "transformer/diffusion_pytorch_model.safetensors", "patch_embed.proj.weight"
    expected = load_file(MINIATURE_DIR / file)[key] - 1e-3 * momentum
    torch.testing.assert_close(weights(run / "checkpoint-1")[file, key], expected, rtol=0, atol=1e-7)
    assert_resumes_exactly(mine, cache, run, TWO_STEPS)


GROWING = '''class Growing(torch.optim.SGD):
    """Keeps its step size in the group, as Prodigy does."""

    def step(self):
        for group in self.param_groups:
            group["d"] = 3 * group.get("d", 1)
            group["lr"] *= group["d"]
        super().step()


def make_optimizer('''


def test_state_in_a_parameter_group_resumes(edit, cache, tmp_path, repeatable):
    mine = edit(LORA, ("def make_optimizer(", GROWING), (ADAMW, "Growing(parameters, 0.1)"))
    flags = (TWO_STEPS,)
    run = train(mine, cache, tmp_path / "run", *flags)
    assert torch.load(run / "checkpoint-2/optimizer_groups.pt")[0]["d"] == 9
    assert_resumes_exactly(mine, cache, run, *flags)


def test_a_lora_is_known_as_one_whatever_its_flags_are_called(edit, cache, tmp_path):
    source = (ROOT / f"{LORA}.py").read_text()
    (flag,) = [line for line in source.splitlines(keepends=True) if 'add("--lora_layers"' in line]
    default = "        args.lora_layers = args.lora_layers or LORA_LAYERS\n"
    mine = edit(LORA, (flag, ""), (default, ""), ("(transformer, args.lora_layers)", '(transformer, "to_q")'))
    card = (train(mine, cache, tmp_path / "run", "--max_train_steps 1") / "README.md").read_text()
    assert "load_lora_weights" in card and "subfolder" not in card


@pytest.mark.slow
def test_a_sigma_for_each_frame_keeps_its_shape_in_the_held_out_loss(edit, cache, tmp_path):
    drawn = ("torch.tensor(sigma, dtype=torch.float32)", "torch.from_numpy(rng.random(frames, np.float32))")
    used = ("view(-1, 1, 1, 1, 1)", "view(len(latents), 1, latents.shape[2], 1, 1)")
    flags = "--max_train_steps 1 --eval_fraction 0.3 --train_batch_size 2"
    by_frame = train(edit(LORA, drawn, used), cache, tmp_path / "run", flags)
    plain = train(LORA, cache, tmp_path / "plain", flags)
    assert column(by_frame, "loss") != column(plain, "loss") and len(column(by_frame, "eval_loss")) == 2


def test_every_key_of_a_batch_is_the_users(edit, cache, tmp_path):
    keys = '        "latents": latents,\n        "weight": 0.25,\n        "first_index": 3,\n        "seed": 2,\n'
    weighted = LOSS.rstrip() + ' * batch["weight"].float() * (batch["first_index"] - batch["seed"])\n'
    mine = edit(LORA, ('        "latents": latents,\n', keys), (LOSS, weighted))
    run, plain = (train(name, cache, tmp_path / name, "--max_train_steps 1") for name in (mine, LORA))
    assert column(run, "loss") == pytest.approx([0.25 * column(plain, "loss")[0]])


DOCSTRING = 'what the stock pipeline gives it."""\n'
PREDICTION = "    return model(**inputs, return_dict=False)[0]\n"
BLOCK = "    transformer.transformer_blocks[1]"
SAME_PREDICTION = {
    "a longer docstring": (DOCSTRING, DOCSTRING.replace('"""', '\n\n    More.\n    """')),
    "a log": (PREDICTION, f'    print(batch["source"], batch["step"], noisy.std())\n{PREDICTION}'),
    "another spelling": (PREDICTION, "    return model(**inputs).sample\n"),
    "a hook that reads": (ATTACH, f"{ATTACH}{BLOCK}.register_forward_hook(lambda *given: print(len(given)))\n"),
    "noise in training": (PREDICTION, f'    inputs["timestep"] = timestep + 0.01 * model.training\n{PREDICTION}'),
}
OTHER_PREDICTION = {
    "a scaled output": (PREDICTION, PREDICTION.replace("return ", "return 1.001 * ")),
    "another mask": (PREDICTION, f'    inputs["condition_mask"] = 0 * inputs["condition_mask"]\n{PREDICTION}'),
    "a hook that writes": (ATTACH, f"{ATTACH}{BLOCK}.ff.register_forward_hook(lambda *given: given[2] * 0.9)\n"),
    "a hook on an adapter that is still zero": (
        ATTACH,
        f"{ATTACH}{BLOCK}.attn1.to_v.lora_B.default.register_forward_hook(lambda *given: given[2] * 2)\n",
    ),
    "a shorter text": ('    text = batch["text"]\n', '    text = batch["text"][:, :8]\n'),
    "an output that differs in later frames": (
        PREDICTION,
        "    return model(**inputs).sample.index_fill(2, torch.arange(noisy.shape[2]).to(noisy.device)[2:], 0)\n",
    ),
    "a window of tokens": (
        ATTACH,
        f"{ATTACH}{BLOCK}.ff.register_forward_hook(lambda *given: given[2] * (given[2].shape[1] <= 8))\n",
    ),
    "another activation": (ATTACH, f"{ATTACH}{BLOCK}.ff.net[0].approximate = 'tanh'\n"),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", [*SAME_PREDICTION, *OTHER_PREDICTION])
def test_weights_need_their_trainer_only_if_it_predicts_otherwise(edit, cache, tmp_path, change):
    mine = edit(LORA, (SAME_PREDICTION | OTHER_PREDICTION)[change])
    run = train(mine, cache, tmp_path / "run", "--max_train_steps 1 --rank 2")
    flags = words("--format comfyui --weights", run, "--output_dir", tmp_path / "exported")
    with pytest.raises(InputError, match="trainer") if change in OTHER_PREDICTION else nullcontext():
        export.main(export.parse_args(flags))
    assert (tmp_path / "exported").exists() == (change in SAME_PREDICTION)


def test_a_module_that_the_loss_applies_to_the_input_is_recorded_and_a_head_is_not(edit, cache, tmp_path, caplog):
    attach, head_loss = documented(HEAD)
    gain = (attach[0], f"{attach[1]}    transformer.gain = torch.nn.Linear(1, 1)\n")
    use = ("    velocity = predict", "    noisy = noisy * model.gain(sigma)\n    velocity = predict")
    run = train(edit(LORA, gain, use, head_loss), cache, tmp_path / "run", "--max_train_steps 1")
    info = json.loads((run / "training_info.json").read_text())
    assert info["input_modules"] == ["gain"] and info["trainer_flags"]
    assert any("gain" in record.message and record.levelname == "WARNING" for record in caplog.records)
    assert all(tensor.isfinite().all() for tensor in weights(run).values())
    with pytest.raises(InputError, match="gain.*predict_velocity"):
        generate(tmp_path / "videos", "--weights", run, "--trainer", *run.glob("trainer-*.py"), "--prompt", "A ball.")


def test_a_head_may_check_its_own_values(edit, cache, tmp_path):
    attach, _ = documented(HEAD)
    guess = "model.sigma_head(velocity.mean((2, 3, 4))).sigmoid()"
    term = f'torch.nn.functional.binary_cross_entropy({guess}[:, 0], batch["sigma"], reduction="none")'
    mine = edit(LORA, attach, (LOSS, f"{LOSS.rstrip()} + {term}\n"))
    info = json.loads((train(mine, cache, tmp_path / "run", "--max_train_steps 1") / "training_info.json").read_text())
    assert not info.get("input_modules") and not info.get("trainer_flags")


@pytest.mark.slow
def test_hooks_give_the_stock_forwards_losses(edit, cache, tmp_path):
    hooks = """    block = transformer.transformer_blocks[1]
    block.attn1.register_forward_hook(lambda module, inputs, output: output * 0.5)
    block.ff.register_forward_pre_hook(lambda module, inputs: (inputs[0].flip(1),))
    transformer.time_embed.register_forward_hook(lambda module, inputs, output: (output[0] * 0.9, output[1]))
"""
    mine, flags = edit(LORA, (ATTACH, ATTACH + hooks)), "--max_train_steps 2 --adam_epsilon 1e-4"
    hooked = train(mine, cache, tmp_path / "hooked", flags)
    assert_equivalent(hooked, train(mine, cache, tmp_path / "stock", flags, "--forward stock"))
    assert column(hooked, "loss") != pytest.approx(column(train(LORA, cache, tmp_path / "plain", flags), "loss"), 0.01)


@pytest.mark.slow
def test_an_added_flag_takes_any_value_is_recorded_and_is_never_published(edit, cache, tmp_path, hub, caplog):
    seed = '    add("--seed",'
    added = (
        '    add("--api_key")\n    add("--offset", type=float, default=0.0)\n    add("--token", on_resume=CONFIRM)\n'
    )
    mine = edit(LORA, (seed, added + seed))
    flags = ("--api_key SECRET --offset -3 --token SECRET --push_to_hub",)
    run = train(mine, cache, tmp_path / "run", *flags, "--max_train_steps 1")
    recorded = json.loads((run / "run.json").read_text())["flags"]
    assert (recorded["api_key"], recorded["offset"], recorded["token"]) == ("SECRET", -3, "SECRET")
    repo = hub.repos["model", "tester/run"]
    assert not any(b"SECRET" in (repo.folder / file).read_bytes() for file in repo.files())

    changed = edit(LORA, (seed, added + seed), ("def main(", "# Mine.\ndef main("))
    train(changed, cache, run, *flags, "--max_train_steps 2 --resume_from_checkpoint latest")
    assert all(path.name in caplog.text for path in run.glob("trainer-*.py"))
    sources = {(tmp_path / f"{name}.py").read_text() for name in (mine, changed)}
    assert {path.read_text() for path in run.glob("trainer-*.py")} == sources
    with pytest.raises(InputError, match="offset was -3.0, is 1.0"):
        train(changed, cache, run, *flags, "--max_train_steps 3 --resume_from_checkpoint latest --offset 1")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (LORA, "transformer.idle = torch.nn.Linear(2, 2)", "idle.weight gets no gradient"),
        (FULL, "transformer.proj_out = torch.nn.Sequential(transformer.proj_out)", "removed proj_out.weight"),
    ],
)
def test_an_edit_that_cannot_work_is_refused_before_any_write(edit, cache, tmp_path, name, change, message):
    with pytest.raises(InputError, match=message):
        train(edit(name, (ATTACH, f"{ATTACH}    {change}\n")), cache, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_stock_weight_that_is_unfrozen_beside_a_bf16_lora_trains_in_fp32(edit, cache, tmp_path):
    mine = edit(LORA, (ATTACH, f"{ATTACH}    transformer.transformer_blocks[0].attn1.norm_q.requires_grad_(True)\n"))
    adam = "--learning_rate 1e-4 --adam_epsilon 1e-15 --adam_beta1 0.9 --adam_beta2 0.999"
    run = train(mine, cache, tmp_path / "run", TWO_STEPS, "--mixed_precision bf16", adam)
    key = "transformer_blocks.0.attn1.norm_q.weight"
    base = load_file(MINIATURE_DIR / "transformer/diffusion_pytorch_model.safetensors")[key].bfloat16().float()
    first, last = (load_file(run / name / "extra_weights.safetensors")[key] for name in ("checkpoint-1", "."))
    assert last.dtype == torch.float32

    # Adam's worked steps, which are far finer than bf16's spacing here.
    assert (first - base).abs().tolist() == pytest.approx([1e-4] * len(base), abs=3e-7)
    states = torch.load(run / "checkpoint-2/optimizer.pt", map_location="cpu").values()
    (state,) = [each for each in states if each["exp_avg"].shape == base.shape]
    mean = state["exp_avg"] / (1 - 0.9**2)
    variance = state["exp_avg_sq"] / (1 - 0.999**2)
    torch.testing.assert_close(first - last, 1e-4 * mean / variance.sqrt(), rtol=0, atol=3e-7)


@pytest.mark.slow
def test_an_optimisers_flag_can_change_on_resuming_but_not_its_class(edit, cache, tmp_path):
    mine = edit(LORA, (ADAMW, "torch.optim.SGD(parameters, args.learning_rate, momentum=args.adam_beta1)"))
    run = train(mine, cache, tmp_path / "run", TWO_STEPS, "--adam_beta1 0.5")
    resume = TWO_STEPS, "--resume_with_changes --resume_from_checkpoint", run / "checkpoint-1"
    other = train(mine, cache, tmp_path / "other", *resume, "--adam_beta1 0.25")
    files = run / "checkpoint-1", run / "checkpoint-2", other / "checkpoint-2"
    first, half, quarter = (torch.load(file / "optimizer.pt")[1]["momentum_buffer"] for file in files)
    torch.testing.assert_close(half - quarter, 0.25 * first, rtol=1e-3, atol=1e-4 * first.abs().max().item())
    with pytest.raises(InputError, match="another optimizer"):
        train(LORA, cache, tmp_path / "adam", *resume)


@pytest.mark.slow
@pytest.mark.parametrize("term", ["flow[:, None]", "flow.mean()", "error.square().mean((1, 3, 4))"])
def test_a_term_that_is_not_one_value_a_clip_is_refused(edit, cache, tmp_path, term):
    loss = f'    flow = error.square().mean(dim=(1, 2, 3, 4))\n    return {{"flow": flow, "other": {term}}}\n'
    with pytest.raises(InputError, match="one value for each clip.*'other'"):
        train(edit(LORA, (LOSS, loss)), cache, tmp_path / "run", "--train_batch_size 2")


@pytest.mark.slow
def test_under_fsdp2_the_loss_may_call_an_added_module_before_the_transformer(edit, cache, tmp_path):
    attach = (ATTACH, f"{ATTACH}    transformer.gain = torch.nn.Linear(1, 1)\n")
    use = ("    velocity = predict", "    noisy = noisy * model.gain(sigma)\n    velocity = predict")
    mine, flags = edit(LORA, attach, use), "--max_train_steps 2 --adam_epsilon 1e-4"
    finish(start(mine, cache, one := tmp_path / "one", flags, "--train_batch_size 2"))
    finish(start(mine, cache, two := tmp_path / "two", flags, ranks=2, environment=FSDP))
    assert_equivalent(two, one)


def attached_late(head):
    """In `make_optimizer`, when the model is on its device, or sharded."""
    first_line = "    parameters = [parameter for"
    late = '    getattr(model, "module", model).sigma_head = torch.nn.Linear(16, 1)\n'
    return [(first_line, late + first_line), head[1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [(LORA, "ddp"), (LORA, "late"), (LORA, "fsdp2"), (FULL, "ddp"), (FULL, "fsdp2")],
)
def test_a_head_and_groups_give_one_run_on_two_ranks_and_resume_there(edit, cache, tmp_path, name, layout):
    head = attached_late(documented(HEAD)) if layout == "late" else documented(HEAD)
    mine = edit(name, *head, *documented(GROUPS if name == LORA else "Another optimiser"))
    flags = TWO_STEPS, "--adam_epsilon 1e-4"
    options = {"ranks": 2, "environment": FSDP if layout == "fsdp2" else None}
    finish(start(mine, cache, one := tmp_path / "one", *flags, "--train_batch_size 2"))
    finish(start(mine, cache, two := tmp_path / "two", *flags, **options))
    assert_equivalent(two, one)
    resume = "--resume_from_checkpoint", one / "checkpoint-1"
    finish(start(mine, cache, resumed := tmp_path / "resumed", *flags, *resume, **options))
    assert_equivalent(resumed, one)


@pytest.mark.slow
def test_what_fsdp2_cannot_do_is_refused(edit, cache, tmp_path):
    bare = (ATTACH, f"{ATTACH}    transformer.gain = torch.nn.Parameter(torch.ones(16))\n")
    edits = {
        "attach it in `add_modules`": attached_late(documented(HEAD)),
        "Growing is not known to work": [("def make_optimizer(", GROWING), (ADAMW, "Growing(parameters, 0.1)")],
        "only inside its module's forward": [bare, (LOSS, "    return (error.mean((2, 3, 4)) * model.gain).sum(1)\n")],
    }
    for message, changes in edits.items():
        logs = finish(start(edit(LORA, *changes), cache, tmp_path / "run", ranks=2, environment=FSDP), 1)
        assert message in logs[0] and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_checkpoint_refuses_an_added_module_of_another_size(edit, cache, tmp_path):
    attach, loss = documented(HEAD)
    run = train(edit(LORA, attach, loss), cache, tmp_path / "run", "--max_train_steps 1")
    wider = edit(LORA, (attach[0], attach[1].replace("out_channels, 1)", "out_channels, 4)")), loss)
    with pytest.raises(InputError, match="has another sigma_head"):
        train(wider, cache, run, "--max_train_steps 2 --resume_from_checkpoint latest")
