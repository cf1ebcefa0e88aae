"""The tuned forward against the stock model."""

import pytest
from tuned.small_model import PLANS, assert_same_step, make_inputs, make_model, step, tuned_copy


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("plan", PLANS)
def test_output_and_gradients_equal_stock(device, plan, lora, compile):
    stock = make_model(lora, device)
    tuned = tuned_copy(stock, plan=PLANS[plan], compile=compile, compile_backend="aot_eager")
    for clean_frames in (0, 2):
        inputs = make_inputs(device, clean_frames=clean_frames)
        assert_same_step(step(tuned, inputs), step(stock, inputs))
