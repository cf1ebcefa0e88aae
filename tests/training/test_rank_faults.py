"""A fault on rank 1 alone, at each stage of a run. No launcher is there to end the other rank."""

from functools import partial

import faults
import pytest
from robots import write_robot
from runs import FSDP, LORA, SHAPE, column, finish, start

CAUSE = "this rank alone cannot"
RUN = "--max_train_steps 3 --eval_fraction 0.2 --checkpointing_steps 2"
slow = partial(pytest.param, marks=pytest.mark.slow)


def refusing(target, spared_calls=0):
    return {"ranks": 2, "prepare": partial(faults.refuse_on_the_last_rank, target, spared_calls)}


@pytest.mark.parametrize(
    ("target", "spared_calls"),
    [
        slow("cosmos25.training.preflight:check_launch", 0),
        ("cosmos25.training.data.training_data:check_fingerprints", 0),
        slow("cosmos25.training.base_model:read_projection", 0),
        slow("cosmos25.training.placement:check_stock_layers", 0),
        slow("load_sample", 0),  # in the checks on the model
        slow("load_sample", 1),
    ],
)
def test_an_error_before_a_pass_is_told_once_by_the_main_rank(cache, tmp_path, target, spared_calls):
    main, other = finish(start(LORA, cache, tmp_path / "run", RUN, **refusing(target, spared_calls)), 1)
    assert f"{CAUSE} (on process 1)" in main and CAUSE not in other and "Traceback" not in main + other


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "spared_calls", "environment"),
    [
        ("add_modules", 0, None),
        ("make_optimizer", 0, None),
        ("flow_matching_loss", 2, None),  # after the trial pass: in the held-out loss
        ("flow_matching_loss", 2, FSDP),
        ("cosmos25.training:gradient_norm", 1, None),
        ("cosmos25.training.checkpoints.checkpointer:tensors_to_save", 0, FSDP),
    ],
)
def test_an_error_anywhere_else_ends_all_ranks(cache, tmp_path, target, spared_calls, environment):
    ranks = start(LORA, cache, tmp_path / "run", RUN, environment=environment, **refusing(target, spared_calls))
    assert CAUSE in finish(ranks, 1)[1]


@pytest.mark.slow
def test_an_error_while_raw_data_is_encoded_is_told_by_the_main_rank(clips, tmp_path):
    ranks = start(LORA, clips, tmp_path / "run", RUN, SHAPE, **refusing("cosmos25.model.encoders:load_vae"))
    assert f"{CAUSE} (on process 1)" in finish(ranks, 1)[0]


@pytest.mark.slow
@pytest.mark.parametrize("asked", ["", slow("--validation_episodes 1")])
def test_a_guardrail_that_one_rank_lacks_is_lacked_by_all(tmp_path, asked):
    write_robot(tmp_path / "robot")
    flags = [*SHAPE, *f"--action_column action {RUN} {asked}".split()]
    fault = refusing("cosmos25.evaluation.sampling:load_safety_checker")
    main, _ = finish(start(LORA, tmp_path / "robot", tmp_path / "run", flags, **fault), 1 if asked else 0)
    assert f"{CAUSE} (on process 1)" in main
    if not asked:
        assert "are not rolled out" in main and len(column(tmp_path / "run", "loss")) == 3


@pytest.mark.slow
def test_ranks_that_take_different_paths_are_stopped(cache, tmp_path):
    main, _ = finish(start(LORA, cache, tmp_path / "run", RUN, ranks=2, prepare=faults.part_ways), 1)
    assert "out of step" in main
