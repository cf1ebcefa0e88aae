"""Real ranks on the CPU: every split of a global batch is the one-process run."""

import os
import signal
from functools import partial

import accelerate
import faults
import pytest
import torch
from diffusers import CosmosTransformer3DModel
from runs import (
    FSDP,
    FULL,
    LORA,
    SHAPE,
    assert_equivalent,
    assert_identical,
    column,
    command,
    finish,
    free_port,
    start,
    weights,
)

# With the default epsilon Adam turns the rounding noise of a gradient near zero into a whole step.
RUN = "--max_train_steps 4 --checkpointing_steps 2 --conditional_frame_probs 1,1,1 --lr_scheduler cosine"
RUN += " --adam_epsilon 1e-4 --eval_fraction 0.3"
OWN = {LORA: "--rank 8", FULL: "--use_ema"}
CPU = {"ACCELERATE_USE_CPU": "true"}


@pytest.fixture(scope="module", params=[LORA, pytest.param(FULL, marks=pytest.mark.slow)])
def reference(request, bucket_cache, tmp_path_factory):
    """(the trainer, its flags, its one-process run with a global batch of 4)"""
    name, run = request.param, tmp_path_factory.mktemp("reference") / "run"
    finish(start(name, bucket_cache, run, RUN, OWN[name], "--train_batch_size 4"))
    assert len(column(run, "eval_loss")) == 3
    return name, f"{RUN} {OWN[name]}", run


@pytest.mark.parametrize(
    ("ranks", "is_sharded", "context", "flags"),
    [
        (2, False, 1, "--gradient_accumulation_steps 2 --gradient_checkpointing selective"),
        (2, True, 1, "--train_batch_size 2 --gradient_checkpointing full"),
        pytest.param(2, False, 2, "--train_batch_size 4 --gradient_checkpointing full", marks=pytest.mark.slow),
        pytest.param(
            4, True, 2, "--gradient_accumulation_steps 2 --gradient_checkpointing selective", marks=pytest.mark.slow
        ),
    ],
    ids=["ddp", "fsdp2", "context", "context-fsdp2"],
)
def test_every_split_is_the_same_run_and_resumes_on_one_process(
    reference, bucket_cache, tmp_path, ranks, is_sharded, context, flags
):
    name, common, expected = reference
    options = {"ranks": ranks, "environment": FSDP if is_sharded else None, "prepare": faults.report_parallelism}
    flags += f" --context_parallel_size {context}"
    logs = finish(start(name, bucket_cache, run := tmp_path / "run", common, flags, **options))
    for log in logs:
        assert f"world={ranks} sharded={is_sharded} ddp={not is_sharded}" in log
        assert ("heads=2" in log) == (context == 2)
    assert ["Training steps" in log for log in logs] == [True] + [False] * (ranks - 1)
    assert_equivalent(run, expected)
    resume = "--train_batch_size 4 --resume_from_checkpoint", run / "checkpoint-2"
    finish(start(name, bucket_cache, tmp_path / "resumed", common, *resume))
    assert_equivalent(tmp_path / "resumed", expected)


@pytest.mark.slow
def test_one_process_resumes_on_two_under_the_launcher(reference, bucket_cache, tmp_path, load_pipeline):
    name, common, expected = reference
    config = {LORA: "ddp", FULL: "fsdp2"}[name]
    launch = f"accelerate launch --config_file accelerate_configs/{config}.yaml --num_processes 2"
    flags = "--train_batch_size 2 --learning_rate 1e-3 --mixed_precision no --compile off --resume_from_checkpoint"
    places = expected / "checkpoint-2", "--dataset_name", bucket_cache, "--output_dir", tmp_path
    output = command(launch, "--main_process_port", free_port(), f"{name}.py", common, flags, *places, environment=CPU)
    assert ("sharded over 2 processes" in output) == (config == "fsdp2")
    assert_equivalent(tmp_path, expected)
    if name == FULL:
        pipeline = load_pipeline(transformer=CosmosTransformer3DModel.from_pretrained(tmp_path / "transformer"))
    else:
        (pipeline := load_pipeline()).load_lora_weights(tmp_path)
    options = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 1, "output_type": "pt"}
    tuned, base = (
        each(prompt="A ball.", generator=torch.manual_seed(0), **options) for each in (pipeline, load_pipeline())
    )
    assert tuned.frames.isfinite().all() and not torch.allclose(tuned.frames, base.frames, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["", "--use_8bit_adam"])
def test_a_signal_to_one_sharded_rank_stops_all_and_resumes_exactly(cache, tmp_path, optimizer):
    flags, options = f"--max_train_steps 4 --use_ema {optimizer}", {"ranks": 2, "environment": FSDP}
    finish(start(FULL, cache, unbroken := tmp_path / "unbroken", flags, **options))
    stop = partial(faults.signal_in_step, signal.SIGTERM, 2)
    finish(start(FULL, cache, run := tmp_path / "run", flags, **options, prepare=stop), 75)
    finish(start(FULL, cache, run, flags, "--resume_from_checkpoint latest", **options))
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_8bit_state_moves_between_bitsandbytes_and_torchao(cache, tmp_path):
    flags = "--max_train_steps 4 --checkpointing_steps 1 --use_8bit_adam --adam_epsilon 1e-4"
    finish(start(FULL, cache, single := tmp_path / "single", flags, "--train_batch_size 2"))
    resume = "--resume_from_checkpoint", single / "checkpoint-2"
    finish(start(FULL, cache, sharded := tmp_path / "sharded", flags, *resume, ranks=2, environment=FSDP))
    state = torch.load(sharded / "checkpoint-3" / "optimizer.pt")
    assert {moments["state1"].dtype for moments in state.values()} == {torch.uint8, torch.float32}
    resume = "--train_batch_size 2 --resume_from_checkpoint", sharded / "checkpoint-3"
    finish(start(FULL, cache, back := tmp_path / "back", flags, *resume))
    start_weights, expected, ours = weights(single / "checkpoint-2"), weights(single), weights(back)
    for key, tensor in expected.items():  # the two libraries round differently, so compare the distance moved
        assert (ours[key] - tensor).norm() <= 0.05 * (tensor - start_weights[key]).norm(), key


@pytest.mark.slow
@pytest.mark.parametrize("name", [LORA, FULL])
def test_sigma_and_rotary_tables_stay_fp32_under_sharded_bf16(cache, tmp_path, name):
    flags = "--max_train_steps 1 --mixed_precision bf16"
    finish(start(name, cache, single := tmp_path / "single", flags, "--train_batch_size 2"))
    for forward in ("tuned", "stock"):
        options = {"ranks": 2, "environment": FSDP, "prepare": faults.report_input_types}
        logs = finish(start(name, cache, run := tmp_path / forward, flags, "--forward", forward, **options))
        assert all("sigma=torch.float32" in log and "rotary=torch.float32" in log for log in logs)
        assert not any("=torch.bfloat16" in log for log in logs)
        assert column(run, "loss") == pytest.approx(column(single, "loss"), rel=0.05)


@pytest.mark.slow
def test_one_ranks_failure_ends_all_with_its_cause(cache, tmp_path):
    logs = finish(start(LORA, cache, tmp_path / "run", ranks=2, prepare=partial(faults.crash_in_step, 2)), 1)
    assert "fell off the bus" in logs[1]


def test_a_layer_without_gradient_is_named_under_ddp(cache, tmp_path):
    logs = finish(start(LORA, cache, tmp_path / "run", "--lora_layers to_q,crossattn_proj.0", ranks=2), 1)
    assert "crossattn_proj.0.lora_A.default.weight gets no gradient" in logs[0]


@pytest.mark.slow
def test_a_failure_inside_a_sharded_video_ends_all_after_a_save(cache, tmp_path):
    flags = "--validation_prompt ball --validation_steps 2 --num_inference_steps 1"
    options = {"ranks": 2, "environment": FSDP, "prepare": faults.fail_inside_later_videos}
    logs = finish(start(LORA, cache, tmp_path / "run", flags, **options), 1)
    assert "failed at step 2, which is saved (no room for this video)" in logs[1]
    assert (tmp_path / "run" / "checkpoint-2" / "checkpoint.json").exists()


@pytest.mark.slow
def test_two_ranks_encode_raw_data_together(clips, cache, tmp_path):
    flags = "--max_train_steps 2 --adam_epsilon 1e-4"
    finish(start(LORA, clips, tmp_path / "raw", flags, SHAPE, ranks=2))
    finish(start(LORA, cache, tmp_path / "cached", flags, "--train_batch_size 2"))
    assert_equivalent(tmp_path / "raw", tmp_path / "cached")


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (FSDP, "at least two processes"),
        ({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}, "--compile on"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "2"}, "take accumulation out"),
        ({"MASTER_ADDR": "127.0.0.1", "KMP_BLOCKTIME": "1"}, "MULTI_CPU starts one process"),
        pytest.param(
            {"WORLD_SIZE": "2", "ACCELERATE_USE_CPU": "false", "CUDA_VISIBLE_DEVICES": ""},
            "not connected",
            marks=pytest.mark.skipif(accelerate.__version__.startswith("1.12."), reason="it connects them by itself"),
        ),
    ],
)
def test_a_config_that_cannot_take_effect_is_an_error(cache, tmp_path, environment, message):
    assert message in finish(start(LORA, cache, tmp_path / "run", environment=environment), 1)[0]


def test_an_fsdp_setting_that_is_not_applied_is_an_error(cache, tmp_path):
    logs = finish(start(FULL, cache, tmp_path / "run", ranks=2, environment=FSDP | {"FSDP_OFFLOAD_PARAMS": "true"}), 1)
    assert "fsdp_offload_params is true" in logs[0]


@pytest.mark.parametrize(("status", "is_requeued"), [(75, True), (0, False), (1, False)])
def test_the_slurm_example_requeues_only_a_stopped_run(tmp_path, status, is_requeued):
    stand_ins = {"scontrol": f'echo "$@" >> {tmp_path}/calls; [ $1 != show ] || echo 127.0.0.1'}
    stand_ins["srun"] = 'shift; SLURM_PROCID=3 "$@"'
    stand_ins["python"] = f'echo "rank $RANK of $WORLD_SIZE at $MASTER_ADDR:" "$@"; exit {status}'
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_NTASKS": "16", "SLURM_JOB_ID": "7"}
    output = command("bash accelerate_configs/slurm.sbatch train.py --seed 1", status=status, environment=environment)
    assert output == "rank 3 of 16 at 127.0.0.1: train.py --seed 1 --resume_from_checkpoint latest\n"
    assert ("requeue 7" in (tmp_path / "calls").read_text()) == is_requeued
