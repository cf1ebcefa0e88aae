"""What plans keep and repeat, the counts behind the planner, and its choices."""

import gc
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from tuned.small_model import CUDA_ATTENTION, PLANS, make_inputs, make_model, step, tuned_copy

from benchmarks.count import count_blocks, weightless_model
from benchmarks.step_bf16 import bf16_through_fp32
from cosmos25 import InputError
from cosmos25.checkup.measuring import peak_allocation
from cosmos25.tuned import BlockPlan, RecomputePlan, choose_plan, describe_cost, describe_hours, step_flops
from cosmos25.tuned.cost_model import CostModel, Workload, count_fake_step
from cosmos25.tuned.op_counter import OpCounter
from cosmos25.tuned.planner import (
    CHUNKED,
    FULL,
    GIB,
    NONE,
    OFFLOADED,
    SELECTIVE,
    Budget,
    card_bytes,
    fastest_fitting,
    memory_limits,
)

CPU = torch.device("cpu")
SETTINGS = {"shape": (49, 480, 832), "batch_size": 1, "device": CPU, "bf16": True, "optimizer_bytes": 8}


@pytest.fixture(scope="module")
def costs():
    return CostModel(weightless_model("2B", lora=True), Workload((49, 480, 832)), 8)


@pytest.mark.parametrize(("plan", "calls"), [("none", 3), ("selective", 3), ("offloaded", 3), ("full", 6)])
def test_only_full_recompute_repeats_self_attention(monkeypatch, plan, calls):
    attention, key_lengths = torch.nn.functional.scaled_dot_product_attention, []

    def spy(query, key, value, **options):
        key_lengths.append(key.shape[2])
        return attention(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    step(tuned_copy(make_model(True), plan=PLANS[plan]), make_inputs())
    assert key_lengths.count(3 * 3 * 5) == calls


@pytest.mark.slow
def test_a_step_reads_no_value_back_from_the_device():
    # Fake tensors have no values, so `.item()` or a branch on a tensor would raise.
    assert count_fake_step(make_model(True), Workload((9, 32, 32)), PLANS["mixed"]).flops > 0


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
def test_a_step_frees_everything_without_the_garbage_collector(plan):
    model, inputs = tuned_copy(make_model(True), plan=PLANS[plan]), make_inputs()
    step(model, inputs)
    gc.disable()
    with OpCounter() as counter:
        model(**inputs).sample.sum().backward()
        model(**inputs)  # and a pass that is dropped without a backward pass
    gc.enable()
    assert counter.live == 0 < counter.peak


def test_flops_of_2b_equal_a_worked_value(costs):
    tokens, width, text, rank = 20280, 2048, 512, 32
    attention = 4 * tokens * (tokens + text) * width
    linear = 2 * tokens * 14 * width**2
    adapters = 2 * tokens * rank * 22 * width
    assert costs.cost(RecomputePlan((NONE,) * 28)).flops == pytest.approx(
        28 * (3 * attention + 2 * linear + 3 * adapters), 3e-3
    )


def test_matmul_flops_equal_pytorchs_own_count():
    model, workload = make_model(False), Workload((9, 32, 32), bf16=False, compile=False)
    with FlopCounterMode(display=False) as counter:
        workload.loss(model, workload.random_inputs(model, CPU)).backward()
    attention = 3 * 3 * 4 * 12 * (12 + 512) * 64
    counted = count_blocks(model, workload, 3, NONE, stock=True).step
    assert counted.flops == counter.get_flop_counts()["Global"][torch.ops.aten.mm] + attention


def test_a_block_keeps_16_tensors_or_2_or_1_or_none(costs):
    tensor = 20280 * 2048 * 2
    kept = [round(costs.count(block).added.kept / tensor) for block in (NONE, SELECTIVE, FULL, OFFLOADED)]
    assert kept == [16, 2, 1, 0]
    assert costs.count(OFFLOADED).added.offloaded == 2 * tensor
    assert costs.count(CHUNKED).working < costs.count(SELECTIVE).working


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "plan"),
    [
        ({"lora": True}, RecomputePlan((CHUNKED, SELECTIVE, NONE))),
        ({"lora": False}, RecomputePlan((FULL, SELECTIVE, SELECTIVE))),
        ({"lora": True, "use_dora": True, "lora_dropout": 0.1}, PLANS["none"]),
    ],
    ids=["lora", "full", "dora"],
)
def test_counted_memory_is_within_a_tenth_of_real_allocations(options, plan):
    stock, workload = make_model(**options), Workload((13, 128, 256), bf16=False, compile=False)
    model = tuned_copy(stock, plan=plan)

    def one_pass():
        workload.loss(model, workload.random_inputs(model, CPU)).backward()

    one_pass()
    costs = CostModel(model, workload, 8)
    assert costs.cost(plan).memory - costs.resident == pytest.approx(peak_allocation(one_pass, CPU), rel=0.1)


def test_less_memory_gives_a_slower_plan_that_still_fits(costs):
    def blocks_on(card, host=math.inf):
        budget = Budget(card_bytes(card), host)
        plan = fastest_fitting(costs, "auto", budget)
        assert costs.cost(plan).memory <= budget.usable and costs.cost(plan).offloaded <= host
        return plan.blocks

    assert set(blocks_on(80)) == {NONE}
    assert blocks_on(40).count(NONE) > blocks_on(24).count(NONE) > 0
    assert (blocks_on(24)[0], blocks_on(24)[-1]) == (SELECTIVE, NONE)
    assert set(blocks_on(11)) == {OFFLOADED, CHUNKED}
    assert set(blocks_on(11, host=0)) == {FULL, CHUNKED}
    assert fastest_fitting(costs, "auto", Budget(5 * GIB, math.inf)) is None


@pytest.mark.slow
def test_a_named_mode_is_kept_or_refused_with_the_flags_that_help(costs):
    assert choose_plan(costs.transformer, "selective", memory_gib=80, **SETTINGS).blocks == (SELECTIVE,) * 28
    with pytest.raises(InputError, match=r"needs at least 4\d.*23.0 GiB free.*--gradient_checkpointing auto.*float8"):
        choose_plan(costs.transformer, "none", memory_gib=24, **SETTINGS)


@pytest.mark.slow
def test_sharding_and_context_parallelism_divide_what_they_should():
    model, shape = weightless_model("2B", lora=False), (49, 480, 832)
    alone, split = CostModel(model, Workload(shape), 8), CostModel(model, Workload(shape, context_size=4), 8, shards=8)
    assert alone.weights == 4 * 2_059_174_912 == 8 * split.weights
    assert split.count(SELECTIVE).added.kept == pytest.approx(alone.count(SELECTIVE).added.kept / 4, rel=0.05)
    # Query, key, value and the output cross in the forward pass, its replay and the backward pass.
    one, two = (count_blocks(model, split.workload, blocks, SELECTIVE) for blocks in (1, 2))
    assert two.exchanged - one.exchanged == 3 * 4 * (20280 // 4 * 2048 * 2) * 3 // 4


@pytest.mark.slow
def test_dry_run_says_when_nothing_fits():
    text = describe_cost(make_model(True, "meta"), mode="auto", memory_gib=0.001, **SETTINGS)
    assert "20,280 tokens" in text and "These would help" in text and text.count("recompute") == 6


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "700", "job/step/memory.max": "max"}),
        ("5:cpu,cpuacct:/job\n4:memory:/job/step", {"memory/job/memory.limit_in_bytes": "700"}),
        ("4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": "700"}),
    ],
    ids=["v2", "v1", "v1 in a container"],
)
def test_a_control_groups_cap_on_host_memory_is_seen(tmp_path, membership, files):
    texts = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(memory_limits(tmp_path)) == [700]


def test_plans_are_checked():
    with pytest.raises(ValueError, match="offload needs recompute"):
        RecomputePlan((BlockPlan("none", offload=True),))
    with pytest.raises(ValueError, match="2 blocks, and the model has 3"):
        tuned_copy(make_model(True), plan=RecomputePlan.uniform(2, "full"))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", CUDA_ATTENTION)
def test_with_each_cuda_kernel_a_block_offloads_two_tensors_and_keeps_none(monkeypatch, kernel):
    """Fake tensors run these operators' shape functions and autograd formulas without a GPU."""
    attention = CUDA_ATTENTION[kernel]
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *heads, **_: attention(*heads)[0])
    model, workload = make_model(True), Workload((9, 512, 512))
    tensor = workload.tokens(model) * 64 * 2
    added = CostModel(model, workload, 8).count(OFFLOADED).added
    assert added.offloaded == 2 * tensor and added.kept < tensor / 4


@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="this benchmark needs torch 2.9")
@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_the_benchmarks_bf16_emulation_computes_the_same_step():
    model, inputs = tuned_copy(make_model(True, base_dtype=torch.bfloat16)), make_inputs()
    native = step(model, inputs, bf16=True)
    with bf16_through_fp32():
        emulated = step(model, inputs, bf16=True)
    assert all((emulated[name] - value).norm() < 0.03 * value.norm() for name, value in native.items())


@pytest.mark.slow
def test_hours_equal_a_worked_value(costs):
    flops = step_flops(costs.transformer, shape=(49, 480, 832), batch_size=1)
    assert flops == pytest.approx(480e12, rel=0.01)
    assert step_flops(costs.transformer, shape=(13, 256, 320), batch_size=1) == pytest.approx(10.4e12, rel=0.02)
    # 2,000 x 480 / 989 = 971 seconds at the peak rate.
    assert "H100 SXM (80 GB)  0.4 to 0.9 hours" in describe_hours(flops, 2000)
    assert "A100 (80 GB)      22.8 to 45.6 hours" in describe_hours(480e12, 2000, bf16=False)
    assert describe_hours(1e9, 10).count("under 0.1 hours") == 4 and "Estimated" in describe_hours(1e9, 10)
