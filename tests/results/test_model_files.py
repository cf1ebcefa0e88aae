import json
import shutil

import pytest
from diffusers import CosmosTransformer3DModel

from cosmos25 import InputError
from cosmos25.convert.loading import load_weights
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import empty_transformer
from cosmos25.model.files import MINIATURE_DIR, clean_frame_timestep, download_bytes, locate_model
from cosmos25.model.released_configs import POST_TRAINED, PRE_TRAINED, released_config


@pytest.mark.parametrize(
    ("size", "revision", "expected"),
    [("2B", None, 0.0001), ("2B", PRE_TRAINED, -1), ("14B", None, -1), ("14B", POST_TRAINED, -1)],
)
def test_only_the_post_trained_2b_gives_clean_frames_a_timestep_of_their_own(size, revision, expected):
    assert clean_frame_timestep(f"nvidia/Cosmos-Predict2.5-{size}", revision, released_config(size)) == (expected, None)


def test_a_folders_timestep_is_a_guess_with_a_reason_unless_it_is_recorded(tmp_path):
    shutil.copytree(MINIATURE_DIR / "transformer", tmp_path / "transformer")
    for size, expected in (("2B", 0.0001), ("14B", -1)):
        value, reason = clean_frame_timestep(str(tmp_path), None, released_config(size))
        assert value == expected and "--conditional_frame_timestep" in reason
    TrainingInfo(conditional_frame_timestep=0.1).write(tmp_path)
    assert clean_frame_timestep(str(tmp_path), None, released_config("2B")) == (0.1, None)


def test_the_download_is_what_is_not_yet_cached(hub):
    hub.serve("lab/base", MINIATURE_DIR)
    before = download_bytes("lab/base", None, ["vae", "transformer"])
    folder = locate_model("lab/base", None, ["vae"])
    left = (MINIATURE_DIR / "transformer/diffusion_pytorch_model.safetensors").stat().st_size
    assert download_bytes("lab/base", None, ["vae", "transformer"]) == left
    assert before == left + sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    with pytest.raises(InputError, match="lab/absent"):
        download_bytes("lab/absent", None, ["vae"])


@pytest.mark.parametrize("size", ["2B", "14B"])
def test_nvidias_download_is_counted_without_a_login(hub, monkeypatch, size):
    monkeypatch.delenv("HF_TOKEN")
    expected = 2 * empty_transformer(released_config(size)).num_parameters()
    assert download_bytes(f"nvidia/Cosmos-Predict2.5-{size}", None, ["transformer", "scheduler"]) == expected


ONE_LINE = "^[^\n]*Cosmos-Predict2.5, 2B and 14B[^\n]*$"


@pytest.mark.parametrize("name", ["Cosmos3-Nano", "Cosmos-Predict2-2B-Video2World", "Cosmos-Transfer2.5-2B"])
def test_another_cosmos_is_refused_by_its_hub_id(hub, name):
    for refused in (lambda: locate_model(f"nvidia/{name}", None, ()), lambda: load_weights(f"nvidia/{name}/model.pt")):
        with pytest.raises(InputError, match=ONE_LINE):
            refused()
    assert not hub.requests


@pytest.mark.parametrize(
    "pipeline", ["Cosmos3OmniPipeline", "Cosmos2VideoToWorldPipeline", "Cosmos2_5_TransferPipeline"]
)
def test_another_cosmos_is_refused_by_its_folder(tmp_path, pipeline):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
    with pytest.raises(InputError, match=ONE_LINE):
        locate_model(str(tmp_path), None, ())


@pytest.mark.parametrize(
    "change", [{"use_crossattn_projection": False}, {"img_context_dim_in": 8, "img_context_dim_out": 8}]
)
def test_another_cosmos_is_refused_by_its_weights(tmp_path, change):
    config = CosmosTransformer3DModel.load_config(MINIATURE_DIR / "transformer")
    CosmosTransformer3DModel.from_config(config | change | {"_use_default_values": []}).save_pretrained(tmp_path)
    for path in (tmp_path, tmp_path / "diffusion_pytorch_model.safetensors"):
        with pytest.raises(InputError, match=ONE_LINE):
            load_weights(str(path))
