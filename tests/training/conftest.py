import numpy as np
import pytest
from runs import SHAPE, reset_accelerate, words

import preprocess
from cosmos25.model import shapes
from cosmos25.storage.video_writer import write_mp4


def make_cache(clips, *flags):
    folder = clips.with_name("cache")
    reset_accelerate()
    preprocess.main(preprocess.parse_args(words("--dataset_name", clips, "--output_dir", folder, *flags)))
    reset_accelerate()
    return folder


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "clips"
    shapes.write_clips(folder, 8, seed=1, colors=["yellow"])
    return folder


@pytest.fixture(scope="session")
def cache(clips):
    return make_cache(clips, SHAPE)


@pytest.fixture(scope="session")
def raw_text_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw_text") / "clips"
    shapes.write_clips(folder, 2, seed=2)
    return make_cache(folder, SHAPE, "--raw_text")


@pytest.fixture(scope="session")
def bucket_cache(tmp_path_factory):
    """Three shapes, one with a single clip, and most with 9 or 3 tokens a frame, which two ranks cannot halve."""
    folder, rng = tmp_path_factory.mktemp("buckets") / "clips", np.random.default_rng(0)
    for number, shape in enumerate([(9, 48, 48)] * 4 + [(5, 48, 48)] * 2 + [(9, 16, 48)]):
        write_mp4(folder / f"{number}.mp4", rng.integers(0, 256, (*shape, 3), dtype=np.uint8))
        (folder / f"{number}.txt").write_text(f"Noise number {number}.")
    return make_cache(folder, "--buckets 9x48x48 5x48x48 9x16x48")


@pytest.fixture(scope="session")
def load_pipeline():
    """The stock pipeline, loaded with no code of ours."""
    from diffusers import Cosmos2_5_PredictBasePipeline

    from cosmos25.model.files import MINIATURE_DIR

    class Unchecked:
        def to(self, device):
            return self

        def check_text_safety(self, prompt):
            return True

    def load(**parts):
        pipeline = Cosmos2_5_PredictBasePipeline.from_pretrained(MINIATURE_DIR, safety_checker=Unchecked(), **parts)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    return load
