"""The real-width step on fake CUDA tensors, which catch a stray CPU tensor or a wrong type without a GPU."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from tuned.small_model import CUDA_ATTENTION

from cosmos25.checkup.steps import build_model
from cosmos25.tuned import RecomputePlan, apply_tuned_forward
from cosmos25.tuned.cost_model import Workload
from cosmos25.tuned.planner import CHUNKED, FULL, FULL_OFFLOADED, NONE, OFFLOADED, SELECTIVE

EVERY_PLAN = RecomputePlan((NONE, SELECTIVE, CHUNKED, OFFLOADED, FULL, FULL_OFFLOADED))
WORKLOAD = Workload((49, 480, 832))
needs_fake_cuda = pytest.mark.skipif(
    not (torch.cuda.is_available() or hasattr(torch._C, "_ensureCUDADeviceGuardSet")),
    reason="this torch cannot index a fake CUDA tensor without a driver",
)


def fake_loss(device, lora=True, plan=EVERY_PLAN, change=dict):
    """Without autocast, which PyTorch switches off where there is no GPU: the bf16 output layer sets the type."""
    model = build_model("2B", torch.device("meta"), lora=lora, blocks=len(plan.blocks))
    model.proj_out.bfloat16(), model.patch_embed.bfloat16()
    with FakeTensorMode():
        for module in model.modules():
            for name, real in module.named_parameters(recurse=False):
                fake = torch.empty(real.shape, dtype=real.dtype, device=device)
                setattr(module, name, torch.nn.Parameter(fake, real.requires_grad))
        apply_tuned_forward(model, plan=plan)
        inputs = change(WORKLOAD.random_inputs(model, torch.device(device)))
        loss = model(**inputs).sample.float().square().mean()
        if device == "cpu":  # a backward pass on fake CUDA tensors needs a real driver
            loss.backward()
    return model, loss


@pytest.fixture(params=CUDA_ATTENTION)
def kernel_calls(request, monkeypatch):
    calls = []

    def attention(*heads, **_):
        calls.append({(each.device.type, each.dtype, each.shape[1], each.shape[3], each.stride(3)) for each in heads})
        return CUDA_ATTENTION[request.param](*heads)[0]

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    return calls


@pytest.mark.slow
@needs_fake_cuda
def test_every_plan_runs_forward_on_cuda_with_each_kernel(kernel_calls):
    _, loss = fake_loss("cuda")
    assert loss.device.type == "cuda" and loss.requires_grad
    assert kernel_calls == [{("cuda", torch.bfloat16, 16, 128, 1)}] * 12  # what the fused kernels need


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_every_plan_runs_backward_with_each_kernel(kernel_calls, lora):
    model, _ = fake_loss("cpu", lora)
    assert all(each.grad.shape == each.shape for each in model.parameters() if each.requires_grad)
    assert len(kernel_calls) == 12 + 5 + 2  # five plans repeat the attention to the text, and two self-attention too


@needs_fake_cuda
def test_a_stray_cpu_tensor_is_caught():
    with pytest.raises(RuntimeError, match="cuda.*cpu|cpu.*cuda"):
        fake_loss(
            "cuda",
            plan=RecomputePlan((NONE,)),
            change=lambda given: given | {"padding_mask": given["padding_mask"].cpu()},
        )
