"""The tuned forward against the stock model."""

import copy
import inspect
import itertools
import os
import re
import shutil
import statistics
import sys
from pathlib import Path

import pytest
import torch
from diffusers import CosmosTransformer3DModel
from diffusers.models.attention_processor import AttnProcessor2_0
from peft import LoraConfig
from runs import command
from tuned.small_model import (
    PLANS,
    assert_same_step,
    make_inputs,
    make_model,
    relative_errors,
    step,
    tuned_copy,
)

from cosmos25 import InputError
from cosmos25.tuned import RecomputePlan, apply_tuned_forward, compile_problem, forward, unsupported_reason
from cosmos25.tuned.block import block_forward
from cosmos25.tuned.pointwise import Kernels

both_trainers = pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
@both_trainers
@pytest.mark.parametrize("plan", PLANS)
def test_output_and_gradients_equal_stock(device, plan, lora, compile):
    stock = make_model(lora, device)
    tuned = tuned_copy(stock, plan=PLANS[plan], compile=compile, compile_backend="aot_eager")
    for clean_frames in (0, 2):
        inputs = make_inputs(device, clean_frames=clean_frames)
        assert_same_step(step(tuned, inputs), step(stock, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["none", "selective"])
def test_inductor_equals_stock(device, plan, monkeypatch):
    monkeypatch.setattr("cosmos25.tuned.whole_block.SMALL_CLIP_BYTES", 0)
    if device.type == "cpu" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    stock, inputs = make_model(True, device, lora_alpha=4), make_inputs(device)  # A scale of 1 is the default.
    tuned = tuned_copy(stock, plan=PLANS[plan], compile=True)
    assert_same_step(step(tuned, inputs), step(stock, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["selective", "full"])
def test_a_large_clips_compiled_block_equals_stock_for_no_more_flops(device, plan, monkeypatch):
    stock, inputs = make_model(True, device), make_inputs(device)
    tuned = tuned_copy(stock, plan=PLANS[plan], compile=True, compile_backend="aot_eager")
    flops_of_a_small_clip, _ = work_of(tuned, inputs)
    monkeypatch.setattr("cosmos25.tuned.whole_block.SMALL_CLIP_BYTES", 0)
    assert_same_step(step(tuned, inputs), step(stock, inputs))
    assert work_of(tuned, inputs)[0] == flops_of_a_small_clip


def kept_bytes(model, inputs):
    weights, kept = {each.data_ptr() for each in model.parameters()}, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step(model, inputs, bf16=True)
    return sum(size for address, size in kept.items() if address not in weights)


@pytest.mark.slow
@both_trainers
def test_a_block_compiled_whole_keeps_no_more_than_was_counted(device, lora):
    stock, inputs = make_model(lora, device, torch.bfloat16), make_inputs(device, size=(3, 16, 16))
    eager, whole = tuned_copy(stock), tuned_copy(stock, compile=True)
    assert kept_bytes(whole, inputs) <= 1.02 * kept_bytes(eager, inputs)
    assert max(relative_errors(step(whole, inputs, bf16=True), step(eager, inputs, bf16=True)).values()) < 0.05


def work_of(model, inputs):
    """The FLOPs of a step's matmuls, and its attention passes."""
    step(model, inputs)
    with torch.profiler.profile(record_shapes=True) as trace:
        step(model, inputs)
    products = [each for each in trace.events() if each.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
    shapes = [[shape for shape in each.input_shapes if shape][each.name != "aten::mm" :] for each in products]
    attentions = [
        each for each in trace.events() if re.fullmatch("aten::_scaled_dot_product.*(?<!backward)", each.name)
    ]
    return sum(2 * left[0] * left[1] * right[1] for left, right, *_ in shapes), len(attentions)


@pytest.mark.slow
@pytest.mark.parametrize(("plan", "attentions", "kept_tensors"), [("selective", 3, 2), ("full", 4, 1)])
def test_a_compiled_block_recomputes_and_keeps_no_more_than_was_counted(device, plan, attentions, kept_tensors):
    stock, inputs = make_model(True, device), make_inputs(device, size=(3, 16, 16))
    whole = tuned_copy(stock, plan=PLANS[plan], compile=True, compile_backend="aot_eager")
    (flops, passes), (counted, _) = (work_of(each, inputs) for each in (whole, tuned_copy(stock, plan=PLANS[plan])))
    modulation = 3 * 3 * 2 * 6 * 8 * (64 + 192)  # Its rows, one a frame, are computed again too.
    assert 0 < flops <= counted + modulation and passes == 3 * attentions
    shorter = make_model(True, device, config={"num_layers": 2})
    shorter = tuned_copy(shorter, plan=RecomputePlan.uniform(2, plan), compile=True, compile_backend="aot_eager")
    hidden_bytes = 2 * 192 * 64 * 2  # of two clips of 192 tokens
    # The softmax's statistics and the modulation's rows, which are kept uncompiled too, come to less than half of that.
    assert (kept_bytes(whole, inputs) - kept_bytes(shorter, inputs)) / hidden_bytes < kept_tensors + 0.5


def test_two_shapes_are_compiled_whole_and_a_later_hook_still_runs(device):
    torch.compiler.reset()
    stock, graphs = make_model(True, device, config={"num_layers": 1}), []
    backend = lambda graph, _: graphs.append("_flat_block" in graph.code) or graph.forward  # noqa: E731
    tuned = tuned_copy(stock, compile=True, compile_backend=backend)
    tuned.tuning.kernels = Kernels()  # tracing the small ones too would take ten seconds
    for size in [(3, 6, 10), (2, 4, 4), (3, 4, 6)]:
        assert_same_step(step(tuned, make_inputs(device, size=size)), step(stock, make_inputs(device, size=size)))
    assert sum(graphs) == 2
    for model in (stock, tuned):
        model.transformer_blocks[0].attn1.to_v.register_forward_hook(lambda module, args, output: output * 2)
    assert_same_step(step(tuned, make_inputs(device)), step(stock, make_inputs(device)))


def test_a_machine_that_cannot_compile_is_told_why(device, monkeypatch):
    def compile_without_a_compiler(*args, **kwargs):
        raise RuntimeError("Failed to find C compiler.")

    with torch.compiler.set_stance(force_backend="eager"):
        assert compile_problem(device) is None
    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_without_a_compiler)
    assert "Failed to find C compiler." in compile_problem(device)


@pytest.mark.slow
def test_more_buckets_and_batch_sizes_compile_nothing_more(device):
    torch.compiler.reset()
    graphs = []
    stock = make_model(True, device, config={"num_layers": 2})
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    tuned = tuned_copy(stock, plan=RecomputePlan.uniform(2, "selective"), compile=True, compile_backend=backend)

    def graphs_after(batches, sizes):
        for batch, size in itertools.product(batches, sizes):
            inputs = make_inputs(device, batch, size)
            assert_same_step(step(tuned, inputs), step(stock, inputs))
        return len(graphs)

    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        first = graphs_after((1, 2, 3), [(3, 6, 10), (1, 4, 4), (2, 8, 4), (1, 6, 6)])
        assert 8 <= first == graphs_after((1, 4, 5), [(4, 4, 6), (1, 10, 4), (5, 2, 6), (2, 12, 4)])


@both_trainers
@pytest.mark.parametrize("plan", ["none", "offloaded"])
def test_bf16_is_no_further_from_fp32_than_stock(device, lora, plan):
    stock = make_model(lora, device, base_dtype=torch.bfloat16)
    exact, tuned = copy.deepcopy(stock).float(), tuned_copy(stock, plan=PLANS[plan])
    ours, theirs = [], []
    for seed in range(3):
        inputs = make_inputs(device, seed=seed)
        truth = step(exact, inputs)
        ours.append(relative_errors(step(tuned, inputs, bf16=True), truth))
        theirs.append(relative_errors(step(stock, inputs, bf16=True), truth))
    for summary in (lambda e: e["output"], lambda e: statistics.mean(e.values()), lambda e: max(e.values())):
        assert 0 < sum(map(summary, ours)) <= sum(map(summary, theirs))


def test_timestep_and_modulation_stay_fp32_under_autocast(device, monkeypatch):
    stock, inputs = make_model(True, device, base_dtype=torch.bfloat16), make_inputs(device)
    exact, tuned, seen = copy.deepcopy(stock).float(), tuned_copy(stock), []
    monkeypatch.setattr(forward, "block_forward", lambda *args: seen.extend(args[1:]) or block_forward(*args))
    step(tuned, inputs, bf16=True)
    hidden, _, time, time_offset, shared, *_ = seen
    expected_offset, expected_time = exact.time_embed(inputs["hidden_states"], inputs["timestep"].flatten())
    torch.testing.assert_close((time[:, 0], time_offset[:, 0]), (expected_time, expected_offset))
    assert (hidden.dtype, shared.cos.dtype, shared.sin.dtype) == (torch.bfloat16, torch.float32, torch.float32)


ADAPTERS = {
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "dropout": {"lora_dropout": 0.3},
    "bias": {"lora_bias": True},
    "every linear": {"target_modules": r".*(linear_\d|\.proj|proj_out|to_.|to_out\.0|net\.2)"},
    "dora on the modulation": {"target_modules": ["linear_1", "linear_2"], "use_dora": True},
    "query only": {"target_modules": ["to_q"]},
    "mlp only": {"target_modules": ["ff.net.2"]},
    "last block only": {"target_modules": r"transformer_blocks\.2\.attn.\.to_v"},
    "mixed ranks": {"rank_pattern": {"to_k": 2}, "alpha_pattern": {"to_v": 1}},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("plan", ["none", "selective", "full"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_other_adapters_equal_stock(device, adapter, plan):
    stock, inputs = make_model(True, device, **ADAPTERS[adapter]), make_inputs(device)
    tuned = tuned_copy(stock, plan=PLANS[plan])
    torch.manual_seed(2)
    expected = step(stock, inputs)
    torch.manual_seed(2)
    assert_same_step(step(tuned, inputs), expected)


@pytest.mark.parametrize("adapter", ["dora", "dora on the modulation", "every linear"])
def test_other_adapters_train_in_bf16(device, adapter):
    stock, inputs = make_model(True, device, torch.bfloat16, **ADAPTERS[adapter]), make_inputs(device)
    truth = step(copy.deepcopy(stock).float(), inputs)
    ours = relative_errors(step(tuned_copy(stock, plan=PLANS["mixed"]), inputs, bf16=True), truth)
    theirs = relative_errors(step(stock, inputs, bf16=True), truth)
    assert statistics.mean(ours.values()) <= statistics.mean(theirs.values())


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_adapters_can_be_disabled_stacked_and_fused(device):
    stock, inputs = make_model(True, device), make_inputs(device)
    stock.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False), "second")
    tuned, outputs = tuned_copy(stock), []
    for change in (
        lambda model: model.set_adapter(["default", "second"]),
        lambda model: model.set_adapter("second"),
        lambda model: model.disable_adapters(),
        lambda model: (model.enable_adapters(), model.set_adapter("default"), model.fuse_lora()),
    ):
        change(stock), change(tuned)
        outputs.append(stock(**inputs).sample)
        torch.testing.assert_close(tuned(**inputs).sample, outputs[-1], rtol=1e-4, atol=1e-4)
    assert not any(torch.allclose(a, b, atol=1e-3) for a, b in itertools.combinations(outputs, 2))


@pytest.mark.parametrize(
    "change",
    [
        {"timestep": torch.tensor([0.3, 0.9])},
        {"timestep": torch.tensor([0.3])},
        {"fps": 16},
        {"attention_mask": torch.arange(7).expand(2, 7) < torch.tensor([[3], [6]])},
        {"padding_mask": torch.arange(48 * 80).reshape(1, 1, 48, 80).remainder(7).float()},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_arguments_equal_stock(device, change):
    stock = make_model(False, device)
    tuned = tuned_copy(stock, plan=PLANS["selective"])
    step(tuned, make_inputs(device))  # fills the rotary cache
    inputs = make_inputs(device) | {key: value.to(device) if key != "fps" else value for key, value in change.items()}
    assert_same_step(step(tuned, inputs), step(stock, inputs))


def test_text_projection_is_switched_at_call_time(device):
    config = {"use_crossattn_projection": True, "crossattn_proj_in_channels": 40, "encoder_hidden_states_channels": 24}
    stock, raw, projected = (
        make_model(False, device, config=config),
        make_inputs(device, text_width=40),
        make_inputs(device),
    )
    tuned = tuned_copy(stock, plan=PLANS["mixed"])
    assert_same_step(step(tuned, raw), step(stock, raw))
    for model in (stock, tuned):
        model.crossattn_proj.requires_grad_(False)
        model.register_to_config(use_crossattn_projection=False)
    assert_same_step(step(tuned, projected), step(stock, projected))


def test_training_follows_inference_and_a_change_of_plan(device):
    stock, inputs = make_model(True, device), make_inputs(device)
    tuned = tuned_copy(stock, plan=PLANS["full"])
    with torch.inference_mode():
        torch.testing.assert_close(tuned(**inputs).sample, stock(**inputs).sample, rtol=1e-4, atol=1e-4)
    assert_same_step(step(tuned, inputs), step(stock, inputs))
    apply_tuned_forward(tuned, plan=PLANS["offloaded"])
    assert_same_step(step(tuned, inputs), step(stock, inputs))


def test_a_bf16_model_runs_without_autocast_as_in_the_pipeline(device):
    stock = make_model(True, device, torch.bfloat16, use_dora=True, target_modules=["to_q", "linear_1"]).eval()
    inputs = {name: tensor.bfloat16() for name, tensor in make_inputs(device).items()}
    with torch.no_grad():
        found, expected = tuned_copy(stock)(**inputs).sample, stock(**inputs).sample
    assert found.dtype == expected.dtype
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_names_and_signature_are_stock():
    stock = make_model(True)
    tuned = tuned_copy(stock, plan=PLANS["mixed"], compile=True)
    assert list(tuned.state_dict()) == list(stock.state_dict())
    assert list(inspect.signature(tuned.forward).parameters) == list(inspect.signature(stock.forward).parameters)
    assert type(tuned) is CosmosTransformer3DModel


@pytest.mark.parametrize(
    "config",
    [
        {"extra_pos_embed_type": "learnable"},
        {"img_context_dim_in": 8},
        {"controlnet_block_every_n": 2},
        {"patch_size": (2, 2, 2)},
    ],
)
def test_other_architectures_are_refused(config):
    model = make_model(False, config=config)
    assert unsupported_reason(model)
    with pytest.raises(InputError, match="--forward stock"):
        apply_tuned_forward(model)


def test_a_custom_attention_processor_is_refused():
    model = make_model(False)
    assert unsupported_reason(model) is None
    model.transformer_blocks[1].attn2.set_processor(AttnProcessor2_0())
    assert "processor" in unsupported_reason(model)


CHANGED_BLOCK = """
import sys, torch
from tuned.small_model import PLANS, make_inputs, make_model, tuned_copy
from cosmos25.tuned import whole_block

block = whole_block.block_forward
whole_block.block_forward = lambda *arguments: float(sys.argv[1]) * block(*arguments)
model = tuned_copy(make_model(lora=True), plan=PLANS["full"], compile=True)
print(model(**make_inputs())[0].square().sum().item())
"""


@pytest.mark.slow
def test_the_compilers_cache_does_not_outlive_a_change_to_the_block(tmp_path):
    root = Path(__file__).parents[2]
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": f"{root}{os.pathsep}{root / 'tests'}"}
    outputs = [command([sys.executable, "-c", CHANGED_BLOCK, factor], environment=environment) for factor in (1, -1)]
    before, after = (float(re.search(r"(?m)^[\d.]+$", output)[0]) for output in outputs)
    assert after != pytest.approx(before, rel=1e-3)
