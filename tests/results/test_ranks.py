import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from results.runs import RECORDER, Recorder, evaluations, gap, train, write_picture

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def runs(yellow_cache, tmp_path_factory):
    """Jobs do not divide evenly among the ranks, and differ in size and in their number of passes."""
    folder = tmp_path_factory.mktemp("ranks")
    write_picture(folder / "start.png")
    data = [{"width": 16}, {"width": 32, "image_path": "start.png"}, {"width": 48, "num_inference_steps": 2}]
    (folder / "v.json").write_text(json.dumps([{"caption": "a", "num_frames": 5} | entry for entry in data]))
    flags = ["--dataset_name", yellow_cache, "--validation_file", folder / "v.json", "--num_inference_steps", 1]
    flags += [
        "--max_train_steps",
        2,
        "--validation_steps",
        1,
        "--learning_rate",
        1e-4,
        "--use_ema",
        "--sampler",
        "stock",
    ]
    flags += ["--eval_fraction", 0.25, "--eval_steps", 1, "--max_eval_samples", 2, "--train_batch_size", 3]
    Recorder.videos.clear()
    train(yellow_cache, folder / "alone", *flags, "--gradient_accumulation_steps", 2, *RECORDER, full=True)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, "--standalone", "--local_addr"]
    launch += ["127.0.0.1", TESTS / "results" / "two_ranks.py", folder, *flags, "--safety_checker", "__main__:Saver"]
    paths = os.pathsep.join([str(TESTS.parent), str(TESTS)])
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    result = subprocess.run(list(map(str, launch)), env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stderr.count("sharded over 2 processes") == 1
    return folder, list(Recorder.videos), result.stderr


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "context"])
def test_two_ranks_measure_and_draw_what_one_does(runs, layout):
    folder, videos, _ = runs
    assert evaluations(folder / layout) == [pytest.approx(line, rel=1e-3) for line in evaluations(folder / "alone")]
    assert len(list((folder / layout).glob("validation/step-2/*-compared.mp4"))) == 3
    for expected in videos[-3:]:
        last = max((folder / f"{layout}-frames").glob(f"{expected.shape[2]}-*.npy"))
        assert gap(np.load(last), expected) <= 2


def test_ranks_share_the_prompts(runs):
    assert len(list((runs[0] / "ddp-frames").iterdir())) == 9


def test_a_failure_on_one_rank_hangs_no_other(runs):
    assert runs[2].count("Step 1: the validation video of 'a' failed: RuntimeError: only this rank fails") == 2
