"""The shipped miniature, its judge, its recipe and the quickstart."""

import re
import sys

import av
import numpy as np
import pytest
import torch
from runs import command

from cosmos25.model import shapes
from cosmos25.model.files import MINIATURE_DIR, fingerprint, is_miniature


def test_it_is_at_most_8_mb():
    assert sum(path.stat().st_size for path in MINIATURE_DIR.rglob("*") if path.is_file()) <= 8_000_000


def test_the_judge_reads_drawn_clips_and_passes_nothing_else():
    rng, palette = np.random.default_rng(0), shapes.COLORS | shapes.UNSEEN_COLORS
    for colour, shape, motion in shapes.scenes(120, list(palette)):
        assert shapes.judge(shapes.draw_clip(palette[colour], shape, motion, rng)) == (colour, motion)
    orange = shapes.draw_clip((240, 130, 40), "ball", "up", rng)
    assert shapes.judge(orange[[0] * 9]) == (None, None)
    assert shapes.judge(rng.integers(0, 256, orange.shape, dtype=np.uint8)) == (None, None)


@pytest.mark.slow
def test_the_stock_pipeline_draws_the_asked_colour_and_motion(load_pipeline, device):
    scenes, options = shapes.scenes(64), {"height": 32, "width": 32, "num_frames": 9, "output_type": "np"}
    prompts, generator = [shapes.caption(*scene) for scene in scenes], torch.Generator().manual_seed(0)
    videos = (load_pipeline().to(device)(prompt=prompts, generator=generator, **options).frames * 255).astype(np.uint8)
    right = sum(shapes.judge(video) == scene[::2] for video, scene in zip(videos, scenes, strict=True))
    print(f"{right} of 64")
    assert right >= 0.9 * 64


@pytest.mark.slow
def test_the_recipe_builds_a_whole_pipeline(tmp_path):
    flags = "--vae_steps 1 --transformer_steps 2 --num_clips 8 --work_dir", tmp_path, "--output_dir", tmp_path / "built"
    command(sys.executable, "tools/build_miniature.py", *flags)
    files = [{path.relative_to(folder) for path in folder.rglob("*")} for folder in (tmp_path / "built", MINIATURE_DIR)]
    assert files[0] == files[1]
    assert is_miniature(MINIATURE_DIR) and fingerprint(tmp_path / "built", "vae") != fingerprint(MINIATURE_DIR, "vae")


@pytest.mark.slow
def test_the_quickstart_teaches_a_new_colour(tmp_path):
    output = command(sys.executable, "quickstart.py --output_dir", tmp_path)
    before, after = map(int, re.findall(r"yellow in \d+ of 32 videos \((\d+)%\)", output))
    assert before < 25 and after >= 90
    assert not re.findall(r".*(?:Warning|deprecat|torchao).*", output)
    assert "nvidia/Cosmos-Predict2.5-2B" in "".join(output.split("For the real 2B model")[1:])
    for name in ("before", "after"):
        with av.open(tmp_path / f"{name}.mp4") as video:
            assert next(video.decode(video=0)).width > 500
