import io
import json
import math
import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
from diffusers import CosmosTransformer3DModel
from diffusers.loaders import CosmosLoraLoaderMixin
from diffusers.loaders.single_file_utils import convert_cosmos_transformer_checkpoint_to_diffusers
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model_state_dict
from results.runs import LORA, PROMPT, evaluations, export, generate, train, warnings_in
from safetensors.torch import load_file, save_file
from torch._subclasses import FakeTensorMode

from cosmos25 import InputError
from cosmos25.convert import export as exporter
from cosmos25.convert.locating import locate_weights
from cosmos25.convert.names import TO_NATIVE, native_layer
from cosmos25.convert.reading import read_file
from cosmos25.convert.training_info import TrainingInfo, recorded_info
from cosmos25.model.files import EXTRA_FILE, INFO_FILE, MINIATURE_DIR

ADAPTERS = {
    "alpha": {},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "patterns": {"rank_pattern": {"to_q": 2}, "alpha_pattern": {"attn2.to_v": 3}},
    "every layer": {"target_modules": "all-linear"},
}


def load(folder=MINIATURE_DIR):
    model, keys = CosmosTransformer3DModel.from_pretrained(folder / "transformer", output_loading_info=True)
    assert not keys["missing_keys"] + keys["unexpected_keys"]
    return model


@torch.no_grad()
def output(model):
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(1, 16, 2, 4, 4, generator=generator)
    text = torch.randn(1, 7, model.config.crossattn_proj_in_channels, generator=generator)
    masks = {"condition_mask": torch.zeros(1, 1, 2, 4, 4), "padding_mask": torch.zeros(1, 1, 32, 32)}
    return model.eval()(latents, torch.tensor([0.7]), text, **masks).sample


def assert_same_function(one, other):
    torch.testing.assert_close(output(one), output(other), rtol=1e-3, atol=1e-3)
    assert (output(one) - output(load())).abs().max() > 0.03


def save_adapter(folder, **options):
    """A model with a random adapter, which PEFT and Diffusers also save to `folder`."""
    torch.manual_seed(0)
    model = load()
    model.add_adapter(LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["to_q", "to_v", "net.2"]} | options))
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data += 0.02 * torch.randn_like(parameter)
    config = model.peft_config["default"].to_dict()
    CosmosLoraLoaderMixin.save_lora_weights(
        folder, get_peft_model_state_dict(model), transformer_lora_adapter_metadata=config
    )
    return model


def with_adapter(folder, base=MINIATURE_DIR):
    model = load(base)
    model.load_lora_adapter(str(folder), weight_name=LORA, use_safetensors=True)
    return model


def from_native(state):
    """Through Diffusers' own converter, which shares nothing with ours."""
    model = load()
    model.load_state_dict(convert_cosmos_transformer_checkpoint_to_diffusers(dict(state)))
    return model


@pytest.fixture(scope="module")
def native_base(tmp_path_factory):
    return torch.load(export(MINIATURE_DIR, "nvidia", tmp_path_factory.mktemp("native")) / "model.pt")


@pytest.mark.parametrize("kind", ADAPTERS)
def test_merged_weights_compute_what_the_adapter_does(tmp_path, kind):
    adapted = save_adapter(tmp_path, **ADAPTERS[kind])
    assert_same_function(load(export(tmp_path, "merged", tmp_path / "merged")), adapted)


def test_a_scaled_merge_in_shards(lora_run, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "SHARD_BYTES", 10**6)
    export(lora_run, "merged", tmp_path, "--lora_scale", 0.5)
    adapted = with_adapter(lora_run)
    adapted.set_adapters(adapted.active_adapters(), 0.5)
    assert_same_function(load(tmp_path), adapted)
    assert len(list(tmp_path.glob("transformer/*.safetensors"))) > 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Notice", "README.md", INFO_FILE, "transformer"]


def test_a_merge_in_bf16_says_what_rounding_costs(lora_run, tmp_path, caplog):
    (file,) = export(lora_run / "checkpoint-1", "merged", tmp_path, "--dtype", "bf16").glob("transformer/*.safetensors")
    assert {tensor.dtype for tensor in load_file(file).values()} == {torch.bfloat16}
    assert re.search(r"\d\.\d%", caplog.text)


def test_model_pt_has_nvidias_names_and_the_adapters_effect(lora_run, tmp_path):
    state = torch.load(export(lora_run, "nvidia", tmp_path) / "model.pt")
    assert_same_function(from_native(state), with_adapter(lora_run))
    # The converter would let a Diffusers name through, so here are the parameters of NVIDIA's minimal_v4_dit.py.
    attention = ("q_proj", "k_proj", "v_proj", "output_proj", "q_norm", "k_norm")
    block = [f"{kind}_attn.{layer}" for kind in ("self", "cross") for layer in attention]
    block += [f"adaln_modulation_{part}.{n}" for part in ("self_attn", "cross_attn", "mlp") for n in (1, 2)]
    layers = [
        f"blocks.{n}.{layer}" for n in range(load().config.num_layers) for layer in [*block, "mlp.layer1", "mlp.layer2"]
    ]
    layers += ["x_embedder.proj.1", "t_embedder.1.linear_1", "t_embedder.1.linear_2", "t_embedding_norm"]
    layers += ["final_layer.linear", "final_layer.adaln_modulation.1", "final_layer.adaln_modulation.2"]
    assert state.keys() == {f"net.{layer}.weight" for layer in [*layers, "crossattn_proj.0"]} | {
        "net.crossattn_proj.0.bias"
    }


@pytest.mark.parametrize("kind", ["alpha", "rslora", "patterns", "every layer"])
def test_a_comfyui_lora_has_its_strength_there_and_back(tmp_path, native_base, kind):
    adapted = save_adapter(tmp_path, **ADAPTERS[kind])
    lora, patched = load_file(export(tmp_path, "comfyui", tmp_path / "comfy") / "comfyui_lora.safetensors"), {}
    for key, weight in native_base.items():
        name = key.replace("net.", "diffusion_model.", 1).removesuffix(".weight")
        if f"{name}.alpha" in lora:  # ComfyUI's rule: alpha over the rank, times up @ down
            alpha, up, down = (lora.pop(f"{name}.{part}") for part in ("alpha", "lora_B.weight", "lora_A.weight"))
            weight = weight + alpha / len(down) * up @ down
        patched[key] = weight
    assert not lora
    assert_same_function(from_native(patched), adapted)
    assert_same_function(with_adapter(export(tmp_path / "comfy", "diffusers", tmp_path / "back")), adapted)


def test_a_comfyui_lora_may_have_underscores_for_dots(tmp_path):
    adapted = save_adapter(tmp_path, **ADAPTERS["every layer"])
    renamed = {}
    for key, tensor in load_file(export(tmp_path, "comfyui", tmp_path / "comfy") / "comfyui_lora.safetensors").items():
        layer, part = re.fullmatch(r"diffusion_model\.(.+)\.(alpha|lora_.\.weight)", key).groups()
        part = part.replace("lora_A", "lora_down").replace("lora_B", "lora_up")
        renamed[f"lora_unet_{layer.replace('.', '_')}.{part}"] = tensor
    save_file(renamed, tmp_path / "other.safetensors")
    assert_same_function(load(export(tmp_path / "other.safetensors", "merged", tmp_path / "merged")), adapted)


@pytest.mark.parametrize("prefix", ["lora_transformer_", "lora_unet_", "lycoris_"])
def test_diffusers_names_may_have_underscores_for_dots(tmp_path, prefix):
    layers = sorted(layer.replace("#", "1") for layer in TO_NATIVE)
    flat = [prefix + layer.replace(".", "_") for layer in layers]
    tensors = {f"{name}.lora_{part}.weight": torch.ones(2, 2) for name in flat for part in ("down", "up")}
    save_file(tensors | {f"{name}.alpha": torch.tensor(n + 1.0) for n, name in enumerate(flat)}, tmp_path / LORA)
    _, adapter = read_file(tmp_path / LORA)
    assert [adapter.strength(layer) for layer in layers] == [(n + 1) / 2 for n in range(len(layers))]


def strength_with(folder, header, tensors=(), **options):
    """Of an adapter of rank 4."""
    matrices = {f"transformer.proj_out.lora_{m}.weight": torch.ones(4, 4) for m in "AB"}
    save_file(matrices | dict(tensors), folder / LORA, header)
    return read_file(folder / LORA, **options)[1].strength("proj_out")


@pytest.mark.parametrize("key", ["alpha", "lora_alpha", "network_alpha", "ss_network_alpha", "transformer.lora_alpha"])
def test_the_alpha_may_be_in_the_header(tmp_path, caplog, key):
    assert strength_with(tmp_path, {key: "2"}) == strength_with(tmp_path, {key: "2.0"}, lora_alpha=2) == 0.5
    assert strength_with(tmp_path, {key: "2", "use_rslora": "True"}) == 1
    assert strength_with(tmp_path, {key: "2"}, {"transformer.proj_out.alpha": torch.tensor(8)}) == 2
    assert "--lora_alpha" not in caplog.text
    with pytest.raises(InputError, match=" 2.*--lora_alpha"):
        strength_with(tmp_path, {key: "2"}, lora_alpha=3)


def test_a_header_that_is_unclear_about_the_alpha(tmp_path, caplog):
    with pytest.raises(InputError, match=r"2\.0, 8\.0.*--lora_alpha"):
        strength_with(tmp_path, {"alpha": "2", "lora_alpha": "8"})
    assert strength_with(tmp_path, {"alpha": "2", "lora_alpha": "8"}, lora_alpha=8) == 2
    assert strength_with(tmp_path, {"ss_network_alpha": "None"}) == 1
    assert "--lora_alpha" in caplog.text


@pytest.mark.parametrize("dora", [False, True])
def test_a_lora_as_diffusers_examples_save_it(tmp_path, dora):
    adapted = save_adapter(tmp_path, lora_alpha=4, use_dora=dora)
    state = convert_state_dict_to_diffusers(get_peft_model_state_dict(adapted))
    CosmosLoraLoaderMixin.save_lora_weights(tmp_path, state)
    assert_same_function(load(export(tmp_path, "merged", tmp_path / "merged", "--lora_alpha", 4)), adapted)


@pytest.mark.slow
def test_a_native_checkpoint_becomes_a_pipeline_that_trains(full_run, yellow_cache, native_base, tmp_path):
    tuned = torch.load(export(full_run, "nvidia", tmp_path / "native", "--use_ema") / "model.pt")
    state = native_base | {key.replace("net.", "net_ema.", 1): tensor for key, tensor in tuned.items()}
    state |= {"net.accum_iteration": torch.tensor(9), "net.pos_embedder.seq": torch.arange(128.0)}
    state |= {
        "net.blocks.0.self_attn.q_norm._extra_state": io.BytesIO(b"fp8"),
        "net.t_embedding_norm._extra_state": None,
    }
    torch.save(state, tmp_path / "nvidia.pt")
    model = export(tmp_path / "nvidia.pt", "diffusers", tmp_path / "model", "--use_ema")
    torch.testing.assert_close(load(model).state_dict(), load(full_run / "ema").state_dict(), rtol=0, atol=0)
    flags = ["--pretrained_model_name_or_path", model, "--eval_fraction", 0.25, "--eval_steps", 2]
    run = train(yellow_cache, tmp_path / "run", *flags, "--validation_prompt", "a", "--max_train_steps", 1)
    assert evaluations(run)[0]["eval_loss"] == pytest.approx(evaluations(full_run)[-1]["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("own_base", [False, True])
def test_a_native_lora_becomes_an_adapter_that_trains(lora_run, yellow_cache, native_base, tmp_path, own_base):
    lora = load_file(export(lora_run, "comfyui", tmp_path / "comfy") / "comfyui_lora.safetensors")
    state = {}
    for key, tensor in native_base.items():  # as PEFT leaves NVIDIA's network
        layer = key.removeprefix("net.").removesuffix(".weight")
        if f"diffusion_model.{layer}.alpha" in lora:
            key = f"net.{layer}.base_layer.weight"
            state |= {
                f"net.{layer}.lora_{m}.default.weight": lora[f"diffusion_model.{layer}.lora_{m}.weight"] for m in "AB"
            }
        state[key] = tensor * (1.1 if own_base and layer == "final_layer.linear" else 1)
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(InputError, match="--lora_alpha"):
        export(tmp_path, "diffusers", tmp_path / "out")
    imported = export(tmp_path, "diffusers", tmp_path / "out", "--lora_alpha", 12)
    assert (imported / "transformer").exists() == own_base
    if own_base:
        merged = load(export(imported, "merged", tmp_path / "merged"))
        torch.testing.assert_close(output(merged), 1.1 * output(with_adapter(lora_run)), rtol=1e-3, atol=1e-3)
    else:
        run = train(yellow_cache, tmp_path / "run", "--init_lora", imported, "--eval_fraction", 0.25, "--eval_steps", 2)
        assert evaluations(run)[0]["eval_loss"] == pytest.approx(evaluations(lora_run)[-1]["eval_loss"], rel=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files, and Linux's rule on mappings")
def test_a_checkpoint_larger_than_the_hosts_memory_can_be_read(tmp_path):
    size = psutil.virtual_memory().total + psutil.swap_memory().total + 2**30
    with FakeTensorMode():
        state = {"net.final_layer.linear.weight": torch.empty(size, dtype=torch.uint8)}
    with torch.serialization.skip_data(materialize_fake_tensors=True):  # a hole, which takes no disk
        torch.save(state, tmp_path / "model.pt")
    try:
        assert read_file(tmp_path / "model.pt")[0]["proj_out.weight"][size - 1] == 0
    finally:
        (tmp_path / "model.pt").unlink()


class Trap:
    def __reduce__(self):
        return print, ("code ran",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"net.crossattn_proj.0.weight": None}, "a.pt.*crossattn_proj.0.weight"),
        ({"net.action_embedder.weight": torch.ones(1)}, "a.pt.*net.action_embedder.weight"),
        ({"net.final_layer.linear.weight": torch.ones(2, 2)}, r"a.pt.*proj_out.weight.*\[2, 2\]"),
        ({"net.blocks.0.mlp.layer1.lora_A.weight": torch.ones(2, 2)}, "a.pt.*transformer_blocks.0.ff"),
        ({"config": Trap()}, "a.pt"),
    ],
)
def test_every_key_is_accounted_for(native_base, tmp_path, capsys, change, message):
    torch.save({key: value for key, value in (native_base | change).items() if value is not None}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        export(tmp_path / "a.pt", "merged", tmp_path / "out")
    assert "code ran" not in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["merged", "nvidia", "comfyui"])
def test_a_result_that_does_not_read_back_is_not_kept(lora_run, tmp_path, monkeypatch, kind):
    def save_wrongly(tensors, path, metadata):
        save_file(tensors | {max(tensors): tensors[max(tensors)] + 1}, path, metadata)

    monkeypatch.setattr(exporter, "save_file", save_wrongly)
    with pytest.raises(InputError, match="transformer_blocks"):
        export(lora_run, kind, tmp_path)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_refused(lora_run, full_run, tmp_path):
    def refused(message, weights, kind="merged", *flags, folder=tmp_path / "out"):
        with pytest.raises(InputError, match=message):
            export(weights, kind, folder, *flags)

    refused("--format", full_run, "comfyui")
    refused("transformer.*--output_dir", full_run, folder=full_run)
    refused("--use_ema", lora_run, "merged", "--use_ema")
    refused("--lora_alpha", lora_run, "merged", "--lora_alpha", 3)
    save_adapter(tmp_path / "dora", use_dora=True)
    refused("DoRA", tmp_path / "dora", "comfyui")
    (tmp_path / "cut.safetensors").write_bytes((lora_run / LORA).read_bytes()[:-9])
    refused("cut.safetensors", tmp_path / "cut.safetensors")
    save_file(
        {key: tensor * math.nan for key, tensor in load_file(lora_run / LORA).items()}, tmp_path / "nan.safetensors"
    )
    refused(r"transformer_blocks.*\.weight", tmp_path / "nan.safetensors", "merged", "--lora_alpha", 12)


def test_a_run_knows_its_base_and_notices_another(lora_run, full_run, tmp_path, caplog):
    run = shutil.copytree(lora_run, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["flags"]["pretrained_model_name_or_path"] = str(full_run)
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=f"{full_run} is not"):
        export(run / "checkpoint-1", "merged", tmp_path / "merged")
    merged = export(run / "checkpoint-1", "merged", tmp_path / "merged", "--pretrained_model_name_or_path", full_run)
    assert_same_function(load(merged), with_adapter(run / "checkpoint-1", base=full_run))
    assert any(str(full_run) in message for message in warnings_in(caplog))
    assert not any(
        str(full_run) in (merged / name).read_text() for name in ("README.md", INFO_FILE, "transformer/config.json")
    )


def test_a_local_base_is_found_from_elsewhere_and_missed_when_it_is_not_recorded(
    full_run, yellow_cache, tmp_path, monkeypatch
):
    shutil.copytree(full_run / "transformer", tmp_path / "base" / "transformer")
    monkeypatch.chdir(tmp_path)
    run = train(yellow_cache, tmp_path / "run", "--pretrained_model_name_or_path", "base")
    monkeypatch.chdir(run)
    assert_same_function(load(export(run, "merged", tmp_path / "merged")), with_adapter(run, base=full_run))
    (run / "run.json").unlink()
    for number, weights in enumerate([run, shutil.copytree(run / "checkpoint-2", tmp_path / "copied")]):
        with pytest.raises(InputError, match="miniature.*--pretrained_model_name_or_path"):
            export(weights, "merged", tmp_path / f"wrong{number}")


def test_a_card_that_is_there_stays(lora_run, tmp_path):
    (tmp_path / "README.md").write_text("My notes")
    export(lora_run, "comfyui", tmp_path)
    assert (tmp_path / "README.md").read_text() == "My notes"


def test_extra_weights_are_applied_or_named_and_never_lost(tmp_path, caplog):
    adapted = save_adapter(tmp_path)
    adapted.proj_out.weight.data *= 1.5
    adapted.transformer_blocks[0].attn1.to_v.base_layer.weight.data *= 2
    unfrozen = ("proj_out.weight", "transformer_blocks.0.attn1.to_v.base_layer.weight")
    save_file(
        {key: adapted.state_dict()[key] for key in unfrozen} | {"depth.bias": torch.ones(3)}, tmp_path / EXTRA_FILE
    )
    merged = export(export(tmp_path, "diffusers", tmp_path / "copy"), "merged", tmp_path / "merged")
    assert_same_function(load(merged), adapted)
    assert load_file(merged / EXTRA_FILE).keys() == {"depth.bias"} and re.search(f"depth.*{EXTRA_FILE}", caplog.text)
    generate(tmp_path / "videos", "--weights", tmp_path, "--prompt", PROMPT, "--num_frames", 1)
    assert re.search("depth.*--trainer", caplog.text)
    with pytest.raises(InputError, match="proj_out.*--format"):
        export(tmp_path, "comfyui", tmp_path / "comfy")


def test_an_export_keeps_what_is_known_of_its_training_on_the_hub_too(tmp_path, hub):
    save_adapter(tmp_path)
    info = TrainingInfo("lab/base", "v2", conditional_frame_timestep=-1.0, step=7, trigger_word="sks")
    info.write(tmp_path)
    save_file({"depth.bias": torch.ones(3)}, tmp_path / EXTRA_FILE)
    hub.serve("lab/base", MINIATURE_DIR, revision="v2")
    hub.serve("lab/model", export(tmp_path, "merged", tmp_path / "merged"))
    for number, name in enumerate(["lab/model", "lab/model/transformer"]):
        again = export(name, "merged", tmp_path / str(number))
        assert TrainingInfo.read(again) == info and (again / EXTRA_FILE).exists()


def test_the_facts_in_a_card_of_the_first_release_are_still_read(tmp_path):
    card = (Path(__file__).parents[1] / "release/b888e7b/lora/README.md").read_text()
    card = card.replace("---\n", "---\nbase_model: lab/base\n", 1).replace("BASE_MODEL", "'lab/base', revision='v2'")
    (tmp_path / "README.md").write_bytes(card.replace("\n", "\r\n").encode("utf-8-sig"))
    assert recorded_info(tmp_path / LORA) == TrainingInfo(
        "lab/base", "v2", "7e895f08fa37f8099eb16be07e24aee1", 0.0001, 4, flow_shift=5.0
    )


@pytest.mark.parametrize("start", ["pissa", pytest.param("olora", marks=pytest.mark.slow)])
def test_an_adapter_that_changed_its_base_merges_and_trains_right(yellow_cache, tmp_path, start):
    adapted = save_adapter(tmp_path, init_lora_weights=start, lora_alpha=2)
    assert_same_function(load(export(tmp_path, "merged", tmp_path / "merged")), adapted)
    assert_same_function(with_adapter(export(tmp_path, "diffusers", tmp_path / "plain")), adapted)
    run = train(
        yellow_cache, tmp_path / "run", "--init_lora", tmp_path, "--max_train_steps", 1, "--learning_rate", 1e-9
    )
    assert_same_function(load(export(run, "merged", tmp_path / "trained")), adapted)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        *(
            ("init_lora_weights", start, start)
            for start in ("loftq", "pissa_niter_4", "corda", "lora_ga", "unheard_of")
        ),
        ("modules_to_save", ["proj_out"], "modules_to_save"),
        ("peft_type", "LOHA", "LOHA"),
    ],
)
def test_an_adapter_that_cannot_be_repeated_is_refused_by_name(tmp_path, key, value, named):
    save_file({f"proj_out.lora_{m}.weight": torch.ones(2, 2) for m in "AB"}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2, key: value}))
    with pytest.raises(InputError, match=named) as refusal:
        export(tmp_path, "merged", tmp_path / "out")
    assert not refusal.value.__cause__  # The file is sound, and is not reported as unreadable.


def test_a_config_with_nvidias_names_is_converted_with_its_tensors(tmp_path):
    adapted = save_adapter(tmp_path / "ours", **ADAPTERS["patterns"])
    tensors = {}
    for key, tensor in get_peft_model_state_dict(adapted).items():
        layer, _, part = key.partition(".lora_")
        tensors[f"diffusion_model.{native_layer(layer)}.lora_{part}"] = tensor
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"cross_attn.v_proj": 3}}
    LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "v_proj", "layer2"], **patterns).save_pretrained(tmp_path)
    assert_same_function(with_adapter(export(tmp_path, "diffusers", tmp_path / "out")), adapted)


def test_best_names_the_checkpoint_with_the_lowest_held_out_loss(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "release/b888e7b/lora", tmp_path / "run")
    assert locate_weights(f"{run}/best/", use_ema=False) == run / "checkpoint-4" / LORA
    shutil.rmtree(run / "checkpoint-4")
    assert locate_weights(f"{run}/best", use_ema=False) == run / LORA
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 2, "eval_loss": 0.1}\n{"step": 3, "eval_loss": null}\n{"step": 5, "eval_lo')
    assert locate_weights(f"{run}/best", use_ema=False) == run / "checkpoint-2" / LORA
    (run / "best.json").write_text('{"step": 1}')
    with pytest.raises(InputError, match="checkpoint-1"):
        export(run / "best", "merged", tmp_path / "out")
    with pytest.raises(InputError, match=re.escape(str(tmp_path))):
        export(tmp_path / "best", "merged", tmp_path / "out")
