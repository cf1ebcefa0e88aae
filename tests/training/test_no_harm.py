"""A trainer replaces only what it made, and a refused command changes nothing."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from runs import FULL, LORA, SHAPE, column, finish, snapshot, start, train

from cosmos25 import InputError

PUSH, LATEST = "--max_train_steps 1 --push_to_hub", "--resume_from_checkpoint latest"
RUN = "--checkpointing_steps 1 --eval_fraction 0.3 --rank 2"


@pytest.fixture(scope="module")
def finished(cache, tmp_path_factory):
    return train(LORA, cache, tmp_path_factory.mktemp("finished") / "run", RUN, "--max_train_steps 3")


@pytest.mark.parametrize("resume", ["", LATEST])
@pytest.mark.parametrize(
    "file",
    ["ema/mine.txt", "validation/step-5/a.mp4", "report.html", "run.json", "metrics.jsonl", "Notice", "trace.json"],
)
def test_a_users_file_with_a_runs_name_is_left_alone(cache, tmp_path, file, resume):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text('{"mine": 1}')
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=f"already holds a {file.split('/')[0]}"):
        train(FULL, cache, tmp_path, "--use_ema --validation_prompt ball --profile", resume)
    assert snapshot(tmp_path) == before


def test_folders_that_a_run_does_not_need_stay_and_are_not_pushed(cache, tmp_path, hub):
    for file in ("ema/transformer/mine.txt", "validation/step-1/mine.mp4"):
        (tmp_path / "run" / file).parent.mkdir(parents=True)
        (tmp_path / "run" / file).write_text("mine")
    before = snapshot(tmp_path)
    run = train(FULL, cache, tmp_path / "run", PUSH)
    assert before.items() <= snapshot(tmp_path).items()
    assert not any("mine" in file for file in hub.repos["model", "tester/run"].files())
    with pytest.raises(InputError, match="already holds a validation"):
        train(FULL, cache, run, LATEST, "--max_train_steps 2 --validation_prompt ball")


@pytest.mark.slow
def test_an_edited_card_stays_and_an_unedited_one_is_renewed(cache, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    train(LORA, cache, run, RUN, LATEST, "--max_train_steps 4")
    assert '"steps": 4' in (card := (run / "README.md").read_text())
    (run / "README.md").write_text(edited := card.replace("fine-tune", "fine-tune for towels"))
    train(LORA, cache, run, RUN, LATEST, "--max_train_steps 5")
    assert (run / "README.md").read_text() == edited and '"steps": 5' in (run / "README.new.md").read_text()


@pytest.mark.slow
def test_a_card_that_was_edited_on_the_hub_stays(cache, tmp_path, hub):
    run = train(LORA, cache, tmp_path / "run", PUSH)
    folder = hub.repos["model", "tester/run"].folder
    (folder / "README.md").write_text("Edited on the Hub.")
    train(LORA, cache, run, PUSH, LATEST, "--max_train_steps 2")
    assert (folder / "README.md").read_text() == "Edited on the Hub."
    assert json.loads((folder / "training_info.json").read_text())["step"] == 2


@pytest.mark.parametrize("naming", ["", "--hub_model_id tester/run"])
def test_the_readme_of_an_unrelated_repository_is_never_replaced(cache, tmp_path, hub, naming):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "README.md").write_text("My thesis.")
    hub.serve("tester/run", tmp_path / "notes", private=True)
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="README.md that no trainer wrote"):
        train(LORA, cache, tmp_path / "run", PUSH, naming)
    assert snapshot(tmp_path) == before


def test_another_runs_checkpoint_does_not_overwrite_this_one(cache, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    before = snapshot(run)
    with pytest.raises(InputError, match="is not of it"):
        train(LORA, cache, run, RUN, "--max_train_steps 3 --resume_from_checkpoint", finished / "checkpoint-1")
    assert snapshot(run) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning_rate 0.1", "learning_rate was"),
        ("--max_eval_samples 2", "measured on 4 clips"),
        ("--eval_fraction 0", "held_out_clips was"),
        pytest.param("--gpu_memory_gib 0.001", "needs at least", marks=pytest.mark.slow),
        ("--validation_prompt forbidden --safety_checker results.runs:Recorder", "refuses the prompt"),
    ],
)
def test_a_refused_resume_changes_nothing(cache, finished, tmp_path, flags, message):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "checkpoint-3" / "optimizer.pt").write_text("damaged")
    before = snapshot(run)
    with pytest.raises(InputError, match=message):
        train(LORA, cache, run, RUN, LATEST, "--max_train_steps 3", flags)
    assert snapshot(run) == before


@pytest.mark.parametrize("place", ["latent_file", "index"])
def test_a_cache_cannot_point_outside_its_folder(cache, tmp_path, place):
    copy = shutil.copytree(cache, tmp_path / "cache")
    manifest = json.loads((copy / "manifest.json").read_text())
    index = pq.read_table(copy / manifest["index"]["train"])
    if place == "index":
        manifest["index"]["train"] = str(cache / manifest["index"]["train"])
        (copy / "manifest.json").write_text(json.dumps(manifest))
    else:
        outside = pa.array([str(cache / file) for file in index[place].to_pylist()])
        index = index.set_column(index.column_names.index(place), place, outside)
        pq.write_table(index, copy / manifest["index"]["train"])
    with pytest.raises(InputError, match="outside it|leaves the cache's folder"):
        train(LORA, copy, tmp_path / "run")


@pytest.mark.slow
def test_folders_with_brackets_in_their_names_work(clips, tmp_path):
    data = shutil.copytree(clips, tmp_path / "clips [2024]")
    (data / "manifest.json").write_text('{"recorded": 2024}')
    for steps in (1, 2):
        run = train(LORA, data, tmp_path / "run [1]", SHAPE, LATEST, "--max_train_steps", steps)
    assert column(run, "step") == [1, 2]


def test_a_datasets_cache_that_cannot_be_written_is_not_called_a_damaged_cache(cache, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "file" / "datasets")
    with pytest.raises(InputError, match="set HF_DATASETS_CACHE") as refusal:
        train(LORA, cache, tmp_path / "run")
    assert "damaged" not in str(refusal.value)


def test_the_ranks_of_a_leader_that_refuses_exit_without_a_traceback(cache, finished, tmp_path):
    leader, other = finish(start(LORA, cache, shutil.copytree(finished, tmp_path / "run"), ranks=2), 1)
    assert "already holds a run" in leader and "Traceback" not in leader + other
