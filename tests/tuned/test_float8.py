import copy

import pytest
import torch
from tuned.small_model import PLANS, assert_same_step, make_inputs, make_model, step, tuned_copy

from cosmos25 import InputError
from cosmos25.tuned import store_base_in_float8


def in_float8(model):
    model = copy.deepcopy(model)
    store_base_in_float8(model)
    return model


def true_weights(model):
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "scale") and "base_" in name}
    return {f"{name}.weight": layer.weight.float() * layer.scale for name, layer in layers.items()}


def test_only_the_large_frozen_weights_shrink():
    stock = make_model(True)
    model = in_float8(stock)
    shrunk = {name for name, parameter in model.named_parameters() if parameter.dtype == torch.float8_e4m3fn}
    assert shrunk == {name for name in stock.state_dict() if "base_layer" in name} and len(shrunk) == 3 * 10
    assert list(model.state_dict()) == list(stock.state_dict())
    assert model.dtype == stock.dtype


@pytest.mark.parametrize("size", [1e-3, 1.0, 1e4])
def test_rounding_is_that_of_three_mantissa_bits_whatever_the_weights_size(size):
    stock = make_model(True)
    for parameter in stock.parameters():
        parameter.data *= size
    weights = true_weights(in_float8(stock))
    assert weights
    for name, weight in weights.items():
        assert (weight - stock.get_parameter(name)).norm() < 2**-5 * weight.norm()


@pytest.mark.parametrize("layers", [{}, {"target_modules": ["to_q"]}, {"lora_dropout": 1e-12}], ids=str)
def test_both_forwards_train_as_a_stock_model_of_the_rounded_weights(device, layers):
    rounded, inputs = make_model(True, device, **layers), make_inputs(device)
    model = in_float8(rounded)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and layer.weight.dtype == torch.float8_e4m3fn:
            rounded.get_submodule(name).weight.data = layer.weight.float() * layer.scale
    expected = step(rounded, inputs)
    assert_same_step(step(model, inputs), expected)
    assert_same_step(step(tuned_copy(model, plan=PLANS["mixed"]), inputs), expected)


def test_dora_is_refused():
    with pytest.raises(InputError, match="--float8_base or --use_dora"):
        store_base_in_float8(make_model(True, use_dora=True))
