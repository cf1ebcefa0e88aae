"""Context parallelism, DDP and FSDP2 over the tuned forward, on two real processes: with NCCL given two GPUs."""

import copy
import datetime
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from runs import start_fork_server
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from tuned.small_model import (
    PLANS,
    action_model,
    assert_same_step,
    bend,
    make_inputs,
    make_model,
    relative_errors,
    step,
    tuned_copy,
)

from cosmos25 import InputError
from cosmos25.tuned import apply_tuned_forward, choose_plan, reusing_text, store_base_in_float8
from cosmos25.tuned.block import block_forward

pytestmark = pytest.mark.slow
ENGINES = ("ddp", "fsdp2")
CASES = [
    *itertools.product(["fsdp2"], PLANS, ["lora"], ["eager"]),
    *itertools.product(ENGINES, ["offloaded", "mixed"], ["full"], ["eager"]),
    ("ddp", "offloaded", "lora", "compiled"),
    ("fsdp2", "selective", "full", "compiled"),
]
EDITED_CASES = [("ddp", "none"), ("ddp", "offloaded"), ("fsdp2", "mixed")]
SIZES = [(3, 6, 10), (2, 4, 4)]  # 15 tokens a frame do not divide by two, and 4 do


def edited_model():
    """Actions, and hooks that need whole clips on a block, on a linear layer and on the output layer."""
    model = action_model()
    for path in ("transformer_blocks.0", "transformer_blocks.2.attn1.to_v", "proj_out"):
        model.get_submodule(path).register_forward_hook(lambda _, args, output: bend(output))
    return model


def action_inputs(device="cpu"):
    return make_inputs(device) | {"actions": torch.linspace(-1, 1, 32, device=device).view(2, 8, 2)}


def shard(model, param_dtype):
    policy = MixedPrecisionPolicy(param_dtype, torch.float32, cast_forward_inputs=False)
    mesh = init_device_mesh(model.device.type, (2,))
    for module in (*model.transformer_blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
        module.set_force_sum_reduction_for_comms(True)  # torch 2.8's Gloo cannot average
    return model


def whole_step(model, inputs, bf16=False):
    return {
        name.removeprefix("module."): (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()).cpu()
        for name, tensor in step(model, inputs, bf16).items()
    }


def refusal(function):
    with pytest.raises(InputError) as error:
        function()
    return str(error.value)


def run_rank(rank, folder, backend):
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, f"file://{folder}/store", datetime.timedelta(seconds=300), 2, rank)
    group, results = dist.group.WORLD, {}
    for case in CASES:
        engine, plan, trainer, mode = case
        model = make_model(trainer == "lora", device)
        options = {"compile": mode == "compiled", "compile_backend": "eager"}
        apply_tuned_forward(model, plan=PLANS[plan], context_group=group, **options)
        model = DistributedDataParallel(model) if engine == "ddp" else shard(model, torch.float32)
        with mock.patch("cosmos25.tuned.forward.block_forward", wraps=block_forward) as spy:
            steps = [whole_step(model, make_inputs(device, size=size)) for size in SIZES]
        results[case] = steps, [call.args[1].shape[1] for call in spy.call_args_list[::3]]
    for engine, plan in EDITED_CASES:
        apply_tuned_forward(model := edited_model().to(device), plan=PLANS[plan], context_group=group)
        model = DistributedDataParallel(model) if engine == "ddp" else shard(model, torch.float32)
        results["edited", engine, plan] = whole_step(model, action_inputs(device))

    for engine in ENGINES:  # without a context group, blocks are compiled whole
        model = tuned_copy(make_model(True, device), compile=True, compile_backend="aot_eager")
        model = DistributedDataParallel(model) if engine == "ddp" else shard(model, torch.float32)
        results["whole", engine] = [whole_step(model, make_inputs(device)) for _ in range(2)][-1]
    model, inputs = shard(tuned_copy(make_model(True, device)), torch.float32), make_inputs(device)
    with torch.no_grad(), reusing_text(model):  # FSDP2 frees and gathers the weights between the two steps
        results["video"] = [model(**inputs).sample.cpu() for _ in range(2)][-1]

    model = tuned_copy(make_model(True, device, torch.bfloat16), plan=PLANS["mixed"], context_group=group)
    results["bf16"] = whole_step(shard(model, torch.bfloat16), make_inputs(device), bf16=True)
    for engine in ENGINES:
        store_base_in_float8(model := make_model(True))
        apply_tuned_forward(model.to(device), plan=PLANS["mixed"], context_group=group)
        model = DistributedDataParallel(model) if engine == "ddp" else shard(model, torch.float32)
        results["float8", engine] = whole_step(model, make_inputs(device))
    three_heads = make_model(False, config={"num_attention_heads": 3})
    results["heads"] = refusal(lambda: apply_tuned_forward(three_heads, context_group=group))
    results["tokens"] = refusal(
        lambda: tuned_copy(make_model(False), context_group=group)(**make_inputs(size=(3, 2, 2)))
    )
    settings = {"shape": (9, 32, 32), "batch_size": 1, "device": device, "bf16": False}
    plan = choose_plan(make_model(True), "auto", optimizer_bytes=8, memory_gib=(80, 24)[rank], **settings)
    results["plan"] = str(plan)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("ranks")
    backend = "nccl" if device.type == "cuda" and torch.cuda.device_count() > 1 else "gloo"
    start_fork_server()
    method = "spawn" if backend == "nccl" else "forkserver"
    torch.multiprocessing.start_processes(run_rank, (str(folder), backend), nprocs=2, start_method=method)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_every_rank_gets_one_process_output_and_gradients(ranks):
    expected = {
        trainer: [step(make_model(trainer == "lora"), make_inputs(size=size)) for size in SIZES]
        for trainer in ("lora", "full")
    }
    for case, (rank, share) in itertools.product(CASES, enumerate([[8, 2], [7, 2]])):
        steps, shares = ranks[rank][case]
        assert shares == share, case
        for found, stock in zip(steps, expected[case[2]], strict=True):
            assert_same_step(found, stock)


def test_actions_and_hooks_give_one_process_output_and_gradients(ranks):
    expected = step(edited_model(), action_inputs())
    for rank, case in itertools.product(ranks, EDITED_CASES):
        assert_same_step(rank[("edited", *case)], expected)


def test_blocks_compiled_whole_can_be_replicated_or_sharded(ranks):
    for engine in ENGINES:
        assert_same_step(ranks[0]["whole", engine], step(make_model(True), make_inputs()))


def test_a_sharded_model_reuses_its_text(ranks):
    torch.testing.assert_close(ranks[0]["video"], make_model(True)(**make_inputs()).sample, rtol=1e-4, atol=1e-4)


def test_bf16_under_fsdp2_is_no_further_from_fp32_than_stock(ranks):
    stock = make_model(True, base_dtype=torch.bfloat16)
    truth = step(copy.deepcopy(stock).float(), make_inputs())
    theirs = step(stock, make_inputs(), bf16=True)
    assert sum(relative_errors(ranks[0]["bf16"], truth).values()) <= sum(relative_errors(theirs, truth).values())


def test_a_float8_base_can_be_replicated_or_sharded(ranks):
    store_base_in_float8(model := make_model(True))
    for engine in ENGINES:
        assert_same_step(ranks[0]["float8", engine], step(model, make_inputs()))


def test_what_cannot_be_split_is_refused(ranks):
    assert "--context_parallel_size 2 does not divide the model's 3 attention heads" in ranks[0]["heads"]
    assert "too few for --context_parallel_size 2" in ranks[1]["tokens"]


def test_ranks_plan_for_the_smallest_card(ranks):
    assert ranks[0]["plan"] == ranks[1]["plan"] and "23.0 GiB" in ranks[0]["plan"]
