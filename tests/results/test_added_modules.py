"""With --trainer, a module that an edit trained is used, is named in a warning, or stops the command."""

import json
import shutil

import pytest
import torch
from results.runs import LORA, PROMPT, RECORDER, gap, generate, warnings_in
from safetensors.torch import save_file

from cosmos25 import InputError
from cosmos25.model.files import EXTRA_FILE, INFO_FILE

TRAINER = """
import argparse
import torch


def parse_args(argv):
    return argparse.Namespace()


def add_modules(transformer, args):
    transformer.gain = torch.nn.Linear(1, 1)
    transformer.sigma_head = torch.nn.Linear(16, 1)
    {attach}


def predict_velocity(model, noisy, timestep, batch, args):
    {use}
    mask = batch["clean"].expand_as(noisy[:, :1]).float()
    padding = noisy.new_zeros(1, 1, 32, 32)
    return model(noisy, timestep, batch["text"], condition_mask=mask, padding_mask=padding).sample
"""
ONE = "noisy.new_ones(1)"
TEXT_HOOK = "lambda layer, inputs, keys: keys * transformer.gain(keys.new_ones(1))"
USES = {
    "input": {"use": f"noisy = noisy * model.gain({ONE})"},
    "comparison": {"use": f"noisy = noisy * (model.gain({ONE}) > 0)"},
    "text": {"attach": f"transformer.transformer_blocks[0].attn2.to_v.register_forward_hook({TEXT_HOOK})"},
}


def write_weights(lora_run, folder, input_modules):
    """The gain is 1, so that using it changes nothing."""
    folder.mkdir()
    shutil.copy(lora_run / LORA, folder)
    info = json.loads((lora_run / INFO_FILE).read_text())
    (folder / INFO_FILE).write_text(json.dumps(info | {"input_modules": input_modules}))
    gain = {"gain.weight": torch.zeros(1, 1), "gain.bias": torch.ones(1)}
    head = {"sigma_head.weight": torch.ones(1, 16), "sigma_head.bias": torch.ones(1)}
    save_file(gain | head, folder / EXTRA_FILE)
    return folder


def write_trainer(folder, attach="", use=""):
    (folder / "mine.py").write_text(TRAINER.format(attach=attach, use=use))
    return folder / "mine.py"


def warnings_on(name, caplog):
    return [message for message in warnings_in(caplog) if name in message]


@pytest.mark.parametrize("use", ["", f"model.gain({ONE})", "noisy = noisy + torch.rand_like(noisy)"])
def test_an_input_module_that_the_prediction_does_not_use_is_refused(lora_run, tmp_path, use):
    weights = write_weights(lora_run, tmp_path / "weights", ["gain"])
    with pytest.raises(InputError, match="gain.*predict_velocity") as refusal:
        generate(tmp_path, "--weights", weights, "--trainer", write_trainer(tmp_path, use=use), "--prompt", PROMPT)
    assert "sigma_head" not in str(refusal.value)
    assert not list(tmp_path.glob("*.mp4"))


@pytest.mark.slow
@pytest.mark.parametrize("way", USES)
def test_a_used_module_passes_and_the_check_leaves_no_trace(lora_run, tmp_path, recorder, caplog, way):
    weights = write_weights(lora_run, tmp_path / "weights", ["gain"])
    flags = ["--prompt", PROMPT, "--seed", 0, 1, *RECORDER]
    generate(tmp_path, "--weights", weights, "--trainer", write_trainer(tmp_path, **USES[way]), *flags)
    assert not warnings_on("gain", caplog)
    assert len(warnings_on("sigma_head", caplog)) == 1
    generate(tmp_path, "--weights", lora_run, *flags)
    assert gap(recorder.videos[0], recorder.videos[2]) <= 1


def test_any_other_unused_module_gets_the_same_warning_with_and_without_a_trainer(lora_run, tmp_path, caplog):
    flags = ["--weights", write_weights(lora_run, tmp_path / "weights", None), "--prompt", PROMPT]
    generate(tmp_path, *flags)
    generate(tmp_path, *flags, "--trainer", write_trainer(tmp_path))
    without_trainer, with_trainer = warnings_on("gain, sigma_head", caplog)
    assert with_trainer == without_trainer


@pytest.mark.slow
@pytest.mark.parametrize(("has_added_modules", "extra_passes"), [(False, 0), (True, 2)])
def test_the_check_costs_a_pass_for_each_used_module_once(lora_run, tmp_path, capsys, has_added_modules, extra_passes):
    trainer = write_trainer(tmp_path, use="print('pass')")
    weights = lora_run
    if has_added_modules:
        weights = write_weights(lora_run, tmp_path / "weights", None)
        use = "print('pass'); noisy = noisy * model.gain(model.sigma_head(noisy.new_ones(16)))"
        write_trainer(tmp_path, use=use)
    else:
        trainer.write_text(trainer.read_text().replace("torch.nn.Linear", "torch.nn.Identity"))
    generate(tmp_path, "--weights", weights, "--trainer", trainer, "--prompt", "a", "b", "--guidance_scale", 1)
    assert capsys.readouterr().out.count("pass") == 2 * 2 + extra_passes
