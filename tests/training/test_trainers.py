"""The two trainers, run for real on the miniature."""

import ast
import importlib
import json
import re
import shutil
import sys

import datasets
import pytest
import torch
from diffusers import CosmosTransformer3DModel
from diffusers.loaders import CosmosLoraLoaderMixin
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model
from runs import (
    FULL,
    LORA,
    ROOT,
    SHAPE,
    assert_equivalent,
    assert_identical,
    column,
    command,
    open_data,
    train,
    weights,
    words,
)
from safetensors.torch import load_file, save_file

import export
import train_cosmos25_t2w_lora
from cosmos25 import InputError, tuned
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.model.released_configs import released_config
from cosmos25.training import placement

BASE = load_file(MINIATURE_DIR / "transformer" / "diffusion_pytorch_model.safetensors")


def definitions(path):
    source = (ROOT / path).read_text()
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: (ast.dump(node), ast.get_source_segment(source, node)) for node in nodes}


def test_functions_of_one_name_are_identical():
    lora, full = definitions(f"{LORA}.py"), definitions(f"{FULL}.py")
    assert {name for name in lora.keys() & full.keys() if lora[name] != full[name]} == {"parse_args", "main"}


def test_the_package_imports_no_script():
    scripts = {path.stem for path in ROOT.glob("*.py")}
    for path in (ROOT / "cosmos25").rglob("*.py"):
        assert not scripts & set(re.findall(r"^\s*(?:from|import) (\w+)", path.read_text(), re.MULTILINE)), path


def test_imports_run_one_way():
    layers = ["storage", "cli", "model", "records", "data", "tuned", "convert", "generation", "evaluation"]
    layers += ["ranking", "publishing", "training", "checkup"]
    for path in (ROOT / "cosmos25").glob("*/**/*.py"):
        own = layers.index(path.relative_to(ROOT).parts[1])
        used = re.findall(r"^\s*(?:from|import) cosmos25(?:\.| import )(\w+)", path.read_text(), re.MULTILINE)
        assert not set(used) & set(layers[own + 1 :]), path


def predict(transformer, text):
    generator, device = torch.Generator().manual_seed(0), transformer.device
    inputs = {"hidden_states": torch.randn(1, 16, 3, 4, 4, generator=generator), "timestep": torch.tensor([0.6])}
    inputs |= {"condition_mask": torch.zeros(1, 1, 3, 4, 4), "padding_mask": torch.zeros(1, 1, 32, 32)}
    with torch.no_grad():
        return transformer(encoder_hidden_states=text.to(device), **{k: v.to(device) for k, v in inputs.items()})[
            0
        ].cpu()


@pytest.fixture
def trained(monkeypatch):
    """The model in memory at the end of each LoRA run."""
    models = []
    monkeypatch.setattr(train_cosmos25_t2w_lora, "add_modules", lambda transformer, args: models.append(transformer))
    return models


@pytest.mark.parametrize(
    "flags",
    [
        "--rank 4 --lora_alpha 16 --lora_dropout 0.3",
        "--rank 4 --use_rslora --lora_layers attn1.to_q,proj_out,norm1.linear_2",
        "--rank 4 --lora_alpha 2.5 --use_dora",
    ],
)
def test_the_stock_pipeline_loads_the_adapter_at_its_trained_strength(cache, tmp_path, load_pipeline, trained, flags):
    run = train(LORA, cache, tmp_path / "run", "--max_train_steps 3 --learning_rate 1e-2", flags)
    pipeline = load_pipeline()
    text = pipeline.encode_prompt("A yellow ball.", do_classifier_free_guidance=False)[0].detach()
    before = predict(pipeline.transformer, text)
    pipeline.load_lora_weights(run)
    expected = predict(trained[0].eval(), pipeline.transformer.crossattn_proj(text))
    torch.testing.assert_close(predict(pipeline.transformer, text), expected, rtol=1e-4, atol=1e-4)
    assert (before - expected).abs().max() > 0.01
    frozen = {
        name.replace(".base_layer", ""): x.cpu() for name, x in trained[0].state_dict().items() if "lora" not in name
    }
    torch.testing.assert_close(frozen, BASE, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_step_one_sees_the_base_and_trains_fp32_weights(cache, tmp_path, precision):
    flags = "--max_train_steps 1 --mixed_precision", precision
    runs = [train(FULL, cache, tmp_path / "full", *flags), train(LORA, cache, tmp_path / "lora", *flags)]
    runs.append(train(LORA, cache, tmp_path / "dora", "--use_dora", *flags))
    losses = [column(run, "loss")[0] for run in runs]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5 if precision == "no" else 0.05)
    for run in runs:
        assert all(x.dtype == torch.float32 for x in weights(run).values())
        assert any((x != x.bfloat16()).any() for x in weights(run).values())


@pytest.mark.slow
@pytest.mark.parametrize("is_raw", [False, True])
def test_a_full_fine_tune_trains_the_projection_only_on_raw_text(cache, raw_text_cache, tmp_path, is_raw):
    run = train(FULL, raw_text_cache if is_raw else cache, tmp_path / "run", "--max_train_steps 2 --cfg_dropout 0")
    model = CosmosTransformer3DModel.from_pretrained(run, subfolder="transformer")
    still = {name for name, tensor in model.state_dict().items() if torch.equal(tensor, BASE[name])}
    assert still == (set() if is_raw else {"crossattn_proj.0.weight", "crossattn_proj.0.bias"})
    assert str(ROOT) not in (run / "transformer" / "config.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", [LORA, FULL])
def test_the_forward_and_the_split_of_a_batch_do_not_change_the_run(bucket_cache, tmp_path, name):
    common = "--max_train_steps 3 --conditional_frame_probs 1,1,1 --adam_epsilon 1e-4"
    stock = train(name, bucket_cache, tmp_path / "stock", common, "--forward stock --train_batch_size 4")
    flags = "--forward tuned --gradient_checkpointing selective --gradient_accumulation_steps 4"
    assert_equivalent(train(name, bucket_cache, tmp_path / "tuned", common, flags), stock)


def test_one_step_is_adamw_on_the_clipped_gradient(cache, tmp_path):
    flags = "--max_grad_norm 1e-3 --adam_beta1 0.5 --adam_beta2 0.75 --adam_epsilon 1e-5 --adam_weight_decay 0.5"
    run = train(FULL, cache, tmp_path / "run", "--max_train_steps 1 --checkpointing_steps 1", flags)
    state = torch.load(run / "checkpoint-1" / "optimizer.pt", map_location="cpu")
    gradients = [moments["exp_avg"] / 0.5 for moments in state.values()]
    assert column(run, "grad_norm")[0] > 0.01
    assert torch.nn.utils.get_total_norm(gradients).item() == pytest.approx(1e-3, rel=1e-3)
    torch.testing.assert_close(state[0]["exp_avg_sq"], 0.25 * gradients[0] ** 2, rtol=1e-4, atol=0)
    expected = BASE["patch_embed.proj.weight"] * (1 - 0.5e-3) - 1e-3 * gradients[0] / (gradients[0].abs() + 1e-5)
    ours = weights(run)["transformer/diffusion_pytorch_model.safetensors", "patch_embed.proj.weight"]
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_raw_data_gives_the_run_that_its_cache_gives(clips, cache, tmp_path, repeatable):
    direct = train(LORA, clips, tmp_path / "direct", SHAPE, "--num_train_epochs 2 --train_batch_size 5")
    assert column(direct, "step") == [1, 2, 3, 4]
    assert_identical(direct, train(LORA, cache, tmp_path / "cached", "--max_train_steps 4 --train_batch_size 5"))


@pytest.mark.slow
def test_a_trainer_takes_the_flags_that_the_data_messages_advise(clips, cache, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(next(clips.glob("*.mp4")), bare)
    with pytest.raises(InputError, match="--default_caption"):
        train(LORA, bare, tmp_path / "run", SHAPE)
    flags = "--default_caption ball --trigger_word sks --raw_text --vae_tiling"
    run = train(LORA, bare, tmp_path / "run", SHAPE, flags)
    assert list(datasets.load_dataset(str(run / "cache"), split="train")["caption"]) == ["sks ball"]
    assert json.loads((run / "cache" / "manifest.json").read_text())["text_features"] == "raw"
    with pytest.raises(InputError, match="another run: dataset_name was"):
        train(LORA, bare, run, SHAPE, flags, "--trigger_word other --resume_from_checkpoint latest")
    with pytest.raises(InputError, match="--camera is for raw data"):
        train(LORA, cache, tmp_path / "cached", "--camera top")


@pytest.mark.slow
@pytest.mark.parametrize("has_metadata", [True, False])
def test_a_run_starts_from_an_adapter_and_resumes(cache, tmp_path, has_metadata, repeatable):
    first = train(LORA, cache, tmp_path / "first", "--max_train_steps 2 --rank 4 --lora_alpha 12")
    file = first / "pytorch_lora_weights.safetensors"
    if not has_metadata:
        save_file(load_file(file), file := tmp_path / "bare.safetensors")
    start = "--init_lora", file, "" if has_metadata else "--lora_alpha 12", "--checkpointing_steps 1"
    still = train(LORA, cache, tmp_path / "still", *start, "--max_train_steps 1 --learning_rate 0")
    torch.testing.assert_close(weights(still), weights(first), rtol=0, atol=0)
    assert b'lora_alpha\\": 12' in (still / "pytorch_lora_weights.safetensors").read_bytes()
    unbroken = train(LORA, cache, tmp_path / "unbroken", *start, "--max_train_steps 2")
    resume = "--max_train_steps 2 --resume_from_checkpoint", unbroken / "checkpoint-1"
    assert_identical(train(LORA, cache, tmp_path / "resumed", *start, *resume), unbroken)
    with pytest.raises(InputError, match="has r = 4"):
        train(LORA, cache, tmp_path / "clash", *start, "--rank 8")
    with pytest.raises(InputError, match="init_lora was"):
        train(LORA, cache, tmp_path / "other", *start, *resume, "--init_lora", unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("saved_by", ["a Diffusers example", "ComfyUI"])
def test_a_run_starts_from_an_adapter_under_other_names(cache, tmp_path, saved_by):
    first = train(LORA, cache, tmp_path / "first", "--max_train_steps 2 --rank 4 --lora_layers to_q,to_out.0")
    if saved_by == "ComfyUI":
        export.main(export.parse_args(words("--format comfyui --weights", first, "--output_dir", tmp_path / "other")))
    else:
        state = {key.removeprefix("transformer."): tensor for (_, key), tensor in weights(first).items()}
        CosmosLoraLoaderMixin.save_lora_weights(tmp_path / "other", convert_state_dict_to_diffusers(state))
    start = "--max_train_steps 1 --learning_rate 0 --init_lora", tmp_path / "other"
    still = train(LORA, cache, tmp_path / "still", *start, "--lora_layers to_out.0,to_q")
    torch.testing.assert_close(weights(still), weights(first), rtol=0, atol=0)
    for layers in ("to_q", "to_q,to_k,to_out.0"):
        with pytest.raises(InputError, match="other layers"):
            train(LORA, cache, tmp_path / "clash", *start, "--lora_layers", layers)
    if saved_by == "ComfyUI":
        with pytest.raises(InputError, match="has use_rslora = False"):
            train(LORA, cache, tmp_path / "stronger", *start, "--use_rslora")
    shutil.rmtree(tmp_path / "other")
    resume = "--lora_layers to_out.0,to_q --max_train_steps 2 --resume_from_checkpoint latest"
    assert column(train(LORA, cache, still, *start, resume), "step") == [1, 2]
    with pytest.raises(InputError, match="holds a whole model"):
        train(LORA, cache, tmp_path / "whole", "--init_lora", MINIATURE_DIR)


def test_a_run_starts_from_pefts_own_folder_at_its_alpha(cache, tmp_path):
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["to_q"], init_lora_weights=False)
    base = CosmosTransformer3DModel.from_pretrained(MINIATURE_DIR / "transformer")
    get_peft_model(base, config).save_pretrained(folder := tmp_path / "peft")
    written = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(written | {"of_a_later_peft": None}))
    run = train(LORA, cache, tmp_path / "run", "--max_train_steps 1 --init_lora", folder)
    assert b'lora_alpha\\": 6' in (run / "pytorch_lora_weights.safetensors").read_bytes()
    (folder / "adapter_config.json").write_text(json.dumps(written | {"of_a_later_peft": True}))
    with pytest.raises(InputError, match="uses of_a_later_peft"):
        train(LORA, cache, tmp_path / "refused", "--init_lora", folder)


def test_a_machine_without_a_compiler_trains_unless_compiling_was_typed(cache, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tuned, "compile_problem", lambda device: "no C compiler")
    with pytest.raises(InputError, match="no C compiler.* --compile off"):
        train(LORA, cache, tmp_path / "run", "--compile on")
    args, gpu = train_cosmos25_t2w_lora.parse_args([]), torch.device("cuda")
    assert placement.wants_compile(args, gpu)
    assert not placement.can_compile(args, gpu) and "Steps will be slower" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--float8_base", "--use_paged_adam"])
def test_memory_savers_stay_near_the_plain_run(cache, tmp_path, flag):
    flags = "--max_train_steps 4 --train_batch_size 4"
    plain, saving = train(LORA, cache, tmp_path / "plain", flags), train(LORA, cache, tmp_path / "saving", flags, flag)
    assert column(saving, "loss") != column(plain, "loss")
    assert column(saving, "loss") == pytest.approx(column(plain, "loss"), rel=0.1)


@pytest.mark.slow
def test_a_run_records_itself_but_no_token(cache, tmp_path):
    run = train(LORA, cache, tmp_path / "run", "--max_train_steps 5 --profile --checkpointing_minutes 1e-9")
    record = json.loads((run / "run.json").read_text())
    assert (record["flags"]["rank"], record["versions"]["torch"]) == (32, torch.__version__.split("+")[0])
    for key in ("step_seconds", "samples_per_second", "tokens_per_second", "data_wait_seconds", "peak_memory_gib"):
        assert len(column(run, key)) == 5 and min(column(run, key)) > 0
    assert column(run, "tokens_per_second")[0] == pytest.approx(12 * column(run, "samples_per_second")[0])
    assert len(set(re.findall(r"ProfilerStep#\d", (run / "trace.json").read_text()))) == 3
    assert len(list(run.glob("checkpoint-*"))) == 5
    assert not any(b"hf_loopback" in path.read_bytes() for path in run.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", [LORA, FULL])
@pytest.mark.slow
def test_a_dry_run_counts_and_writes_nothing(name, cache, tmp_path, capsys):
    run = train(name, cache, tmp_path / "run", "--dry_run --gpu_memory_gib 24", SHAPE)
    assert "FLOP" in capsys.readouterr().out and not run.exists()


def test_the_released_config_has_the_published_parameter_count():
    with torch.device("meta"):
        assert CosmosTransformer3DModel(**released_config("2B")).num_parameters() == 2_059_174_912


@pytest.mark.parametrize(
    "script", [LORA, FULL, "preprocess", "generate", "compare", "evaluate", "export", "quickstart"]
)
def test_help_gives_each_default(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(script).parse_args(["--help"])
    shown = {"preprocess": "(default: train)", "generate": "to this folder (default: outputs/videos)"}
    shown |= {"export": "the trained one. The default is 1.", "quickstart": "this many steps (default: 200)"}
    shown["evaluate"] = "results.json here (default: outputs/evaluation)"
    shown["compare"] = "its videos here (default: outputs/comparison)"
    text = " ".join(capsys.readouterr().out.split())
    assert shown.get(script, "--adam_beta2 X (default: 0.999)") in text and "default: None" not in text


@pytest.mark.slow
@pytest.mark.parametrize("name", [LORA, FULL])
def test_a_copy_runs_from_any_folder_and_says_bad_input_in_one_line(cache, tmp_path, name):
    shutil.copy(ROOT / f"{name}.py", tmp_path / "mine.py")
    run = [sys.executable, "mine.py", "--dataset_name", cache, "--max_train_steps=1"]
    options = {"cwd": tmp_path, "environment": {"PYTHONPATH": str(ROOT)}}
    command(run, **options)
    assert weights(tmp_path / "outputs/run")
    output = command(run, status=1, **options)
    assert output.splitlines()[-1].startswith("error: outputs/run") and "Traceback" not in output


@pytest.mark.slow
@pytest.mark.parametrize("name", [LORA, FULL])
def test_real_clips_under_the_launcher_lower_the_loss(shared_clips, tmp_path, load_pipeline, name):
    launch = "accelerate launch --config_file accelerate_configs/single_gpu.yaml", f"{name}.py"
    flags = "--forward tuned --compile off --max_train_steps 20 --train_batch_size 3 --learning_rate 1e-3"
    command(*launch, "--dataset_name", shared_clips / "real", SHAPE, "--output_dir", tmp_path, flags)
    pipeline, trainer = load_pipeline(), train_cosmos25_t2w_lora
    args, data = open_data(tmp_path / "cache", "--seed 99")
    fixed = data.load_batch([data.draw(index) for index in range(48)], step=1).batch

    def loss(transformer):
        transformer.register_to_config(use_crossattn_projection=False)
        return trainer.flow_matching_loss(transformer, fixed, args).mean().item()

    before = loss(pipeline.transformer)
    if name == LORA:
        pipeline.load_lora_weights(tmp_path)
    else:
        pipeline = load_pipeline(transformer=CosmosTransformer3DModel.from_pretrained(tmp_path / "transformer"))
    print(f"loss on fixed noise: {before:.4f} before, {loss(pipeline.transformer):.4f} after")
    assert loss(pipeline.transformer) < 0.8 * before
