import pytest


@pytest.fixture(scope="session")
def yellow_cache(tmp_path_factory):
    import preprocess
    from cosmos25.model.shapes import write_clips

    folder = tmp_path_factory.mktemp("yellow")
    write_clips(folder / "clips", 12, 0, ["yellow"])
    preprocess.main(
        preprocess.parse_args(
            ["--dataset_name", str(folder / "clips"), "--output_dir", str(folder / "cache"), "--buckets", "9x32x32"]
        )
    )
    return folder / "cache"


@pytest.fixture(scope="session")
def lora_run(yellow_cache, tmp_path_factory):
    """Alpha is not the rank, so that losing it shows."""
    from results.runs import PROMPT, train

    flags = ["--rank", 4, "--lora_alpha", 12, "--eval_fraction", 0.25, "--eval_steps", 1, "--validation_prompt", PROMPT]
    flags += ["--checkpointing_steps", 1, "--validation_steps", 2]
    return train(yellow_cache, tmp_path_factory.mktemp("lora"), *flags)


@pytest.fixture(scope="session")
def full_run(yellow_cache, tmp_path_factory):
    from results.runs import train

    flags = ["--use_ema", "--eval_fraction", 0.25, "--eval_steps", 2, "--seed", 5, "--train_batch_size", 3]
    return train(yellow_cache, tmp_path_factory.mktemp("full"), *flags, full=True)


@pytest.fixture
def recorder():
    from results.runs import Recorder

    Recorder.prompts.clear()
    Recorder.videos.clear()
    return Recorder
