"""Whatever a user hooks, subclasses, wraps or adds takes effect under the tuned forward, with the stock shapes."""

import copy
import random

import pytest
import torch
from diffusers import CosmosTransformer3DModel
from diffusers.models.transformers import transformer_cosmos
from torch import nn
from torch.utils._pytree import tree_leaves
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

from cosmos25.checkup.measuring import peak_allocation
from cosmos25.model.actions import example_inputs
from cosmos25.tuned import (
    RecomputePlan,
    apply_tuned_forward,
    describe_edits,
    disagreement,
    store_base_in_float8,
    unsupported_reason,
)
from cosmos25.tuned.cost_model import CostModel, Workload
from cosmos25.tuned.pointwise import HEAD_NORM_EPS, LAYER_NORM_EPS

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:For backward hooks to be called")


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return bend(self.inner(*args, **kwargs))


def subclass(module):
    base = type(module)
    module.__class__ = type("Mine", (base,), {"forward": lambda *a, **k: bend(base.forward(*a, **k))})


def replace_forward(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: bend(forward(*args, **kwargs))


EDITS = {
    "forward hook": lambda module: module.register_forward_hook(lambda _, args, output: bend(output)),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, args: bend(args)),
    "with kwargs": lambda module: module.register_forward_pre_hook(lambda _, *both: bend(both), with_kwargs=True),
    "backward hook": lambda module: module.register_full_backward_hook(lambda _, grads, __: bend(grads)),
    "backward pre-hook": lambda module: module.register_full_backward_pre_hook(lambda _, grads: bend(grads)),
    "subclass": subclass,
    "replaced forward": replace_forward,
    "wrapper": Wrapper,
}


def edit(model, path, kind):
    if isinstance(result := EDITS[kind](model.get_submodule(path)), Wrapper):
        model.set_submodule(path, result)


def called_paths(model):
    """Every module that the stock model calls, but of the blocks only the middle one's."""
    called = []
    for path, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: called.append(path))
    model(**make_inputs(text_width=40))
    return [path for path in called if path and not path.startswith(("transformer_blocks.0", "transformer_blocks.2"))]


def projecting_model(lora):
    config = {"use_crossattn_projection": True, "crossattn_proj_in_channels": 40, "encoder_hidden_states_channels": 24}
    return make_model(lora, config=config, target_modules=["to_v", "ff.net.2"])


@pytest.mark.slow
@pytest.mark.parametrize("everywhere", [False, True], ids=["some", "all"])
@pytest.mark.parametrize("kind", EDITS)
def test_a_layers_hook_still_runs(kind, everywhere):
    """Each kind of edit on each module, made after tuning. With "some", the kinds share the rarer modules out."""
    original, inputs = projecting_model(lora=True), make_inputs(text_width=40)
    original.requires_grad_()
    paths, turn = called_paths(copy.deepcopy(original)), list(EDITS).index(kind)
    assert len(paths) > 60
    main = ["time_embed", "proj_out", *(f"transformer_blocks.1{part}" for part in ("", ".attn1", ".ff", ".attn1.to_v"))]
    paths = paths if everywhere else [*main, *paths[turn :: len(EDITS)]]
    for number, path in enumerate(paths):
        if kind == "wrapper" and ("lora_" in path or "base_layer" in path):
            continue  # PEFT itself reads attributes of these
        stock, tuned = copy.deepcopy(original), tuned_copy(original, plan=list(PLANS.values())[number % len(PLANS)])
        for model in (stock, tuned):
            edit(model, path, kind)
        errors = relative_errors(step(tuned, inputs), step(stock, inputs))
        assert max(errors.values()) < 1e-4, path


@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_before_tuning_changes_the_step_and_is_named(kind):
    stock, tuned, inputs = make_model(True), make_model(True), make_inputs()
    unedited = step(make_model(True), inputs)
    for model in (stock, tuned):
        edit(model, "transformer_blocks.1", kind)
    assert unsupported_reason(tuned) is None and disagreement(tuned, CPU) is None
    apply_tuned_forward(tuned, plan=PLANS["offloaded"])
    assert "transformer_blocks.1: 1 of 3 blocks run the stock code" in describe_edits(tuned)
    expected = step(stock, inputs)
    assert_same_step(step(tuned, inputs), expected)
    first_block = "transformer_blocks.0.attn1.to_q.lora_A.default.weight"
    assert not torch.allclose(expected[first_block], unedited[first_block], rtol=1e-3, atol=0)


@pytest.mark.parametrize("timestep", [None, torch.tensor([0.3, 0.9])], ids=["by frame", "by clip"])
def test_hooks_see_the_stock_shapes_all_at_once(timestep):
    inputs = make_inputs(text_width=40) | ({} if timestep is None else {"timestep": timestep})
    seen = []
    for model in (projecting_model(True), tuned_copy(projecting_model(True))):
        seen.append(shapes := [])
        for path, module in model.named_modules():

            def record(_, *tensors, path=path, shapes=shapes):
                shapes.append((path, [leaf.shape for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor)]))

            if path != "rope":
                module.register_forward_hook(record, with_kwargs=True)
        model(**inputs)
    assert seen[0] == seen[1]


def test_a_hook_in_the_time_embedding_keeps_the_blocks_tuned(monkeypatch):
    model = make_model(True)
    assert describe_edits(model) is None
    edit(model, "time_embed.norm", "forward hook")
    apply_tuned_forward(model, plan=PLANS["offloaded"])
    assert describe_edits(model).endswith("time_embed, at full speed")
    monkeypatch.setattr(transformer_cosmos, "dispatch_attention_fn", None)  # the stock block would fail
    assert step(model, make_inputs())["output"].isfinite().all()


@pytest.mark.parametrize("path", ["attn1.to_q", "ff.net.2", "attn1.to_v.lora_magnitude_vector.default"])
def test_only_the_block_with_an_edited_layer_runs_the_stock_code(path):
    stock, inputs = make_model(True, use_dora=True), make_inputs()
    edit(stock, f"transformer_blocks.2.{path}", "forward hook")
    tuned = tuned_copy(stock, plan=PLANS["offloaded"])
    assert "transformer_blocks.2: 1 of 3 blocks run the stock code" in describe_edits(tuned)
    assert_same_step(step(tuned, inputs), step(stock, inputs))


def test_dora_dropout_and_float8_are_not_edits():
    assert describe_edits(make_model(True, use_dora=True, lora_dropout=0.1)) is None
    store_base_in_float8(model := make_model(True))
    assert describe_edits(model) is None


def test_the_kernels_have_the_stock_models_epsilons():
    block = make_model(False).transformer_blocks[0]
    assert (block.norm1.norm.eps, block.attn1.norm_q.eps) == (LAYER_NORM_EPS, HEAD_NORM_EPS)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.ff.net.append(nn.Tanh()),
        lambda block: setattr(block.ff.net[0], "approximate", "tanh") or block.ff.net[0].proj.weight.data.mul_(3),
        lambda block: setattr(block.attn1.to_out[1], "p", 1.0),
        lambda block: setattr(block.attn2.norm_k, "eps", 0.5),
        lambda block: setattr(block.norm2, "norm", nn.LayerNorm(64, eps=1e-6)),
        lambda block: setattr(block.attn1, "to_k", nn.Linear(64, 64)),
        lambda block: setattr(block.attn1.norm_q, "bias", nn.Parameter(torch.ones(16))),
        lambda block: setattr(block.attn1, "to_k", nn.Sequential(block.attn1.to_k, nn.Softmax(dim=1))),
    ],
    ids=["appended", "gelu", "dropout", "epsilon", "affine norm", "bias", "norm's bias", "mixes tokens"],
)
def test_a_changed_setting_or_module_takes_effect(change):
    stock, inputs = make_model(False), make_inputs()
    change(stock.transformer_blocks[1])
    torch.testing.assert_close(step(tuned_copy(stock, plan=PLANS["mixed"]), inputs), step(stock, inputs))


def test_a_patched_class_takes_effect_and_is_told_once(monkeypatch, caplog):
    stock, inputs = make_model(True), make_inputs()
    tuned, forward = tuned_copy(stock), transformer_cosmos.CosmosAdaLayerNormZero.forward
    monkeypatch.setattr(transformer_cosmos.CosmosAdaLayerNormZero, "forward", lambda *args: bend(forward(*args)))
    for _ in range(2):
        assert_same_step(step(tuned, inputs), step(stock, inputs))
    assert caplog.text.count("3 of 3 blocks run the stock code") == 1


class WithGain(CosmosTransformer3DModel):
    def forward(self, *args, gain, hidden_states, **kwargs):
        return super().forward(*args, hidden_states=gain * hidden_states, **kwargs)


def test_a_forward_of_the_users_own_makes_the_tuned_one_step_aside(caplog):
    stock, inputs = make_model(True), make_inputs() | {"gain": 2}
    tuned = tuned_copy(stock, plan=PLANS["selective"])
    stock.__class__ = tuned.__class__ = WithGain
    assert unsupported_reason(stock) == "WithGain has a forward of its own"
    assert_same_step(step(tuned, inputs), step(stock, inputs))
    assert "steps aside, because WithGain has" in caplog.text and tuned.gradient_checkpointing
    replace_forward(model := make_model(True))
    assert unsupported_reason(model) == "the transformer's forward is replaced"


def test_a_global_hook_makes_the_tuned_forward_step_aside():
    stock, inputs = make_model(True), make_inputs()
    tuned = tuned_copy(stock)
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: bend(out) if type(m) is nn.SiLU else None):
        assert "global hook" in unsupported_reason(stock)
        assert_same_step(step(tuned, inputs), step(stock, inputs))


@pytest.mark.parametrize("plan", PLANS)
def test_actions_reach_every_plan(plan):
    stock, inputs = action_model(), make_inputs() | {"actions": torch.randn(2, 8, 2)}
    tuned = tuned_copy(stock, plan=PLANS[plan])
    assert describe_edits(tuned) == "The tuned forward honours the edits to time_embed, at full speed"
    assert_same_step(step(tuned, inputs), step(stock, inputs))


def test_actions_are_added_in_fp32_to_a_bf16_base():
    model, seen = tuned_copy(action_model(base_dtype=torch.bfloat16)), []
    model.time_embed.register_forward_hook(lambda _, args, output: seen.extend(output))
    model.action_embedder_B_D.register_forward_hook(lambda _, args, output: seen.append(output))
    step(model, make_inputs() | {"actions": torch.randn(2, 8, 2)}, bf16=True)
    assert [tensor.dtype for tensor in seen] == [torch.float32] * 3


def with_a_stock_block():
    model, means = make_model(True), []
    model.transformer_blocks[1].attn1.register_forward_hook(lambda _, args, output: means.append(output.mean().item()))
    model.transformer_blocks[2].ff = Wrapper(model.transformer_blocks[2].ff)
    model.gain = nn.Parameter(torch.ones(()))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("make", [action_model, with_a_stock_block])
def test_counted_memory_follows_the_edits(make):
    workload, plan = Workload((13, 128, 256), bf16=False, compile=False), RecomputePlan.uniform(3, "none")
    apply_tuned_forward(model := make(), plan=plan)

    def one_pass():
        workload.loss(model, workload.random_inputs(model, CPU) | example_inputs(model, 1, 4, CPU)).backward()

    one_pass()
    costs, unedited = CostModel(model, workload, 8), CostModel(make_model(True), workload, 8)
    counted = costs.cost(plan).memory - costs.resident
    assert counted == pytest.approx(peak_allocation(one_pass, CPU), rel=0.1)
    assert counted > 1.05 * (unedited.cost(plan).memory - unedited.resident)


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["offloaded", "mixed"])
def test_edited_models_are_counted_under_context_parallelism(plan):
    def cost(model):
        return CostModel(model, Workload((9, 64, 64), context_size=2), 8).cost(PLANS[plan])

    assert cost(with_a_stock_block()).flops > cost(make_model(True)).flops < cost(action_model()).flops


def test_the_net_catches_an_edit_that_looking_cannot_find(monkeypatch):
    model = make_model(True, lora_dropout=0.5, target_modules=["to_q", "linear_1"])
    assert disagreement(model, CPU) is None
    monkeypatch.setattr("diffusers.models.embeddings.apply_rotary_emb", lambda heads, *_, **__: heads)
    assert "off the model's own" in disagreement(model, CPU)


def test_the_net_is_not_blinded_by_an_adapter_at_zero(monkeypatch):
    model = make_model(True)
    for name, parameter in model.named_parameters():
        parameter.data *= "lora_B" not in name
    monkeypatch.setattr("peft.tuners.lora.Linear._cast_input_dtype", lambda _, x, dtype: -x)  # only the branch's input
    assert "off the model's own" in disagreement(model, CPU)


@pytest.mark.parametrize("is_tuned", [False, True])
def test_the_net_leaves_everything_as_it_was(is_tuned):
    model = action_model(lora_dropout=0.5, base_dtype=torch.bfloat16)
    model.transformer_blocks[0].ff = nn.Sequential(model.transformer_blocks[0].ff, nn.BatchNorm1d(12))
    model.proj_out.register_forward_hook(lambda _, args, output: output + torch.randn(1) + random.random())
    model = tuned_copy(model, plan=PLANS["mixed"]) if is_tuned else model

    def state():
        attributes = [{name: id(value) for name, value in vars(module).items()} for module in model.modules()]
        tensors = {name: (id(each), each.sum().item()) for name, each in model.state_dict(keep_vars=True).items()}
        return attributes, tensors, torch.get_rng_state().tolist(), random.getstate()

    before = state()
    assert disagreement(model, CPU) is None
    assert state() == before


def test_the_net_reads_no_weight_and_survives_code_that_needs_the_real_batch():
    model = make_model(True, "meta")
    model.register_forward_pre_hook(lambda _, args, kwargs: kwargs.pop("pose"), with_kwargs=True)
    assert disagreement(model, CPU) is None and len(model._forward_pre_hooks) == 1
    model.patch_embed.forward = lambda latents: latents.view(1, 999)
    assert "cannot be compared on a small input (RuntimeError" in disagreement(model, CPU)


LATER_CHANGES = {
    "a hook": lambda block: block.ff.net[2].register_forward_hook(lambda module, args, output: 2 * output),
    "a hook in the adapter": lambda block: block.attn1.to_q.lora_B.default.register_forward_pre_hook(
        lambda _, x: 2 * x[0]
    ),
    "a forward": lambda block: setattr(block.attn2.to_v, "forward", lambda text: text.sum(-1, True).repeat(1, 1, 64)),
    "an epsilon": lambda block: setattr(block.attn1.norm_q, "eps", 1.0),
    "a module": lambda block: setattr(block.attn1, "norm_k", torch.nn.Tanh()),
    "a weight": lambda block: setattr(block.norm1.linear_2, "weight", torch.nn.Parameter(torch.ones(192, 8))),
    "a strength": lambda block: block.attn1.to_v.set_scale("default", 3),
    "a merge": lambda block: block.attn1.to_v.merge(),
    "no adapter": lambda block: block.attn1.to_v.enable_adapters(False),
    "another adapter": lambda block: block.attn1.to_v.set_adapter([]),
}


@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_change_between_two_passes_takes_effect(change):
    stock, inputs = make_model(True), make_inputs()
    tuned = tuned_copy(stock)
    with torch.no_grad():
        before = tuned(**inputs).sample
        for model in (stock, tuned):
            LATER_CHANGES[change](model.transformer_blocks[1])
        torch.testing.assert_close(tuned(**inputs).sample, stock(**inputs).sample, rtol=1e-4, atol=1e-4)
        assert change == "a merge" or not torch.allclose(tuned(**inputs).sample, before, atol=1e-4)
