"""Schedules, recipes and the EMA against values worked by hand."""

import json
import math

import pytest
import torch
from runs import FULL, LORA, ROOT, column, train, weights, words

import train_cosmos25_t2w as trainer
from cosmos25 import InputError
from cosmos25.training.ema import exponent_for
from cosmos25.training.schedules import schedule_for

CYCLES = {
    "warm_up_steps": [10, 4],
    "f_start": [0.1, 0],
    "f_max": [1, 0.5],
    "f_min": [0.2, 0.1],
    "cycle_lengths": [50, 24],
}
QUARTER = (1 + math.sqrt(0.5)) / 2  # half a cosine, a quarter of the way down
TERO = {"ref_samples": 100, "rampup_samples": 40, "rampdown_samples": 200, "min_lr_ratio": 0.4}


def parse(*flags):
    return trainer.parse_args(words("--dataset_name none", *flags))


@pytest.mark.parametrize(
    ("flags", "options", "worked"),
    [
        ("warmup_lambda --lr_warmup_steps 4", {}, {0: 0.25, 2: 0.75, 3: 1, 99: 1}),
        (
            "warmup_cosine --lr_warmup_steps 10 --learning_rate 1e-3",
            {"decay_steps": 50, "min_lr": 1e-4},
            {0: 0, 5: 0.5, 10: 1, 20: 0.1 + 0.9 * QUARTER, 50: 0.1, 70: 0.1},
        ),
        ("lambda_linear", CYCLES, {0: 0.1, 5: 0.55, 10: 1, 20: 0.8, 50: 0.2, 51: 0.125, 64: 0.3, 74: 0.1, 900: 0.1}),
        ("lambda_cosine", CYCLES, {5: 0.55, 20: 0.2 + 0.8 * QUARTER, 50: 0.2, 54: 0.5, 64: 0.3, 900: 0.1}),
        ("tero_poly", TERO, {0: 0, 2: 0.5, 10: 1, 40: 0.5, 70: 0.4, 90: 0.2, 100: 0}),
        ("tero_poly", {"formula": "constant", "max_lr_ratio": 0.5}, {0: 0.5, 99: 0.5}),
        ("tero_poly", {}, {68: 1, 99: math.sqrt(70000 / 1024 / 99)}),
        ("constant --lr_warmup_steps 4", {}, {0: 0, 1: 0.25, 50: 1}),
        ("linear --lr_warmup_steps 20", {}, {10: 0.5, 60: 0.5}),
        ("cosine", {}, {25: QUARTER}),
        ("cosine_with_restarts", {"num_cycles": 2}, {25: 0.5, 50: 1}),
        ("polynomial --learning_rate 1", {"power": 2}, {50: 0.25}),
        ("piecewise_constant", {"step_rules": "1:10,0.1"}, {9: 1, 10: 0.1}),
    ],
)
def test_worked_values_for_a_run_of_100_steps_of_10_samples(flags, options, worked):
    args = parse("--lr_scheduler", flags, ["--lr_scheduler_kwargs", json.dumps(options)])
    args.global_batch_size = 10
    schedule = schedule_for(args, 100, getattr(args, "global_batch_size", 1))
    assert {step: schedule(step) for step in worked} == pytest.approx(worked, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cosin", "{}", "--lr_scheduler .*cosine.*tero_poly"),
        ("cosine", '{"f_max": 1}', "takes nothing"),
        ("cosine", "[1]", "takes nothing"),
        ("polynomial", '{"power": "two"}', "cannot make"),
        ("piecewise_constant", "{}", "cannot make"),
        ("lambda_linear", '{"fmax": 1}', "takes warm_up_steps"),
        ("lambda_linear", '{"f_max": [1, 1], "f_min": [0]}', "equally long"),
        ("lambda_linear", '{"warm_up_steps": 9, "cycle_lengths": 9}', "above its warm_up_steps"),
        ("lambda_cosine", '{"f_max": "high"}', "must be a number"),
        ("warmup_cosine", '{"min_lr": 1}', "min_lr below"),
        ("tero_poly", '{"formula": "exp"}', "formula"),
    ],
)
def test_a_bad_schedule_is_refused_with_the_flags(name, options, message):
    with pytest.raises(InputError, match=message):
        parse(["--lr_scheduler", name, "--lr_scheduler_kwargs", options])


@pytest.mark.parametrize(
    ("recipe", "beta1", "decay", "rates"),
    [
        ("nvidia_finetune", 0.9, 1e-3, {0: 2**-14.5 * 1e-6, 2000: 2**-15.5, 100_000: 2**-14.5 * 0.2}),
        ("nvidia_bridge", 0.9, 0.1, {100: 3.2e-4 * 0.99, 400_000: 3.2e-4 * 0.4}),
        ("fastvideo", 0.9, 1e-4, {0: 5e-5}),
        ("nvidia_adamw", 0.5, 1e-2, {2499: 5e-5, 10**6: 1e-4}),
        ("nvidia_adamw_cosine", 0.5, 1e-2, {2500: 5e-5, 10**6: 1e-8}),
    ],
)
def test_recipes(recipe, beta1, decay, rates):
    args = parse([f"@{ROOT}/recipes/{recipe}.args"])
    assert (args.adam_beta1, args.adam_beta2, args.adam_weight_decay) == (beta1, 0.999, decay)
    assert {
        n: args.learning_rate * schedule_for(args, 100, getattr(args, "global_batch_size", 1))(n) for n in rates
    } == pytest.approx(rates)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_argument_file_reads_however_it_was_saved_and_later_flags_win(tmp_path, encoding):
    text = "# it's mine\r\n--seed 3 \\\r\n\r\n--flow_shift=2  # why\r\n--validation_prompt 'un café #1'\r\n"
    (tmp_path / "my flags").write_bytes(text.encode(encoding))
    args = parse([f"@{tmp_path}/my flags", "--seed", 4, "--validation_prompt", "@home"])
    assert (args.seed, args.flow_shift, args.validation_prompt) == (4, 2, ["un café #1", "@home"])


@pytest.mark.parametrize(("text", "message"), [("# to do\n", "holds no flags"), ("--seed '1", "No closing quotation")])
def test_a_bad_argument_file_is_named(tmp_path, text, message):
    (tmp_path / "flags").write_text(text)
    with pytest.raises(InputError, match=message):
        parse([f"@{tmp_path}/flags"])


def test_each_step_logs_the_rate_that_it_used(cache, tmp_path):
    run = train(LORA, cache, tmp_path / "run", "--max_train_steps 3 --lr_warmup_steps 2 --checkpointing_steps 1")
    assert column(run, "lr") == [0, 5e-4, 1e-3]
    moved = [
        max(x.abs().max() for (_, key), x in weights(run / f"checkpoint-{n}").items() if "lora_B" in key)
        for n in (1, 2)
    ]
    assert moved[0] == 0 and moved[1] == pytest.approx(5e-4, rel=0.01)  # Adam's largest move is about the rate


def test_the_ema_follows_nvidias_formula(cache, tmp_path):
    assert exponent_for(0.1) == pytest.approx(6.937, abs=1e-3)
    run = train(FULL, cache, tmp_path / "run", "--max_train_steps 6 --checkpointing_steps 1 --ema_on_host")
    file, key, expected = "transformer/diffusion_pytorch_model.safetensors", "proj_out.weight", 0
    for i in range(6):
        beta = (1 - 1 / (i + 1)) ** 7.937
        expected = beta * expected + (1 - beta) * weights(run / f"checkpoint-{i + 1}")[file, key]
    torch.testing.assert_close(weights(run)[f"ema/{file}", key], expected, rtol=0, atol=1e-6)
    assert (weights(run)[file, key] - expected).abs().max() > 1e-5
