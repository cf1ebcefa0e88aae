import json

import numpy as np
from data.caches import index, manifest
from data.media import difference, numbers
from runs import LORA, column, train
from safetensors.numpy import load_file
from with_lerobot.recording import CAMERAS, FPS, JOINTS, LENGTHS, PER_EPISODE, TASK, columns_of, frames_of

from cosmos25.data.cache.ground_truth import read_truth


def test_a_dataset_that_lerobot_wrote_trains_with_its_own_actions_and_frames(recorded, tmp_path):
    assert json.loads((recorded / "meta/info.json").read_text())["codebase_version"] == "v3.0"
    flags = "--action_column action --tile_cameras --height 32 --width 64 --num_frames 9 --max_train_steps 2"
    run = train(LORA, recorded, tmp_path / "world", flags)
    assert column(run, "step") == [1, 2] and np.isfinite(column(run, "loss")).all()
    assert (run / "pytorch_lora_weights.safetensors").is_file()

    cache = run / "cache"
    assert manifest(cache)["fps"] == FPS and manifest(cache)["actions"]["names"] == JOINTS
    windows, seen = [], []
    for row in index(cache).to_dict("records"):
        assert list(row["captions"]) == [TASK]
        actions = load_file(cache / row["extra_file"])["actions"]
        episode, first = map(int, actions[0, :2])
        assert np.array_equal(actions, columns_of(episode)["action"][first : first + 8])
        windows.append((episode, first))
        if (truth := read_truth(cache, row)) is not None:
            for camera, tile in enumerate(np.split(truth, len(CAMERAS), axis=2)):
                written = frames_of(episode, camera, (32, 32))[first : first + 9]
                assert numbers(tile) == numbers(written) and difference(tile, written) < 10
            seen.append(numbers(truth[:, :, :32])[0])
    lasts = enumerate(length - 9 for length in LENGTHS)  # With next.success, a clip ends where the episode does.
    assert sorted(windows) == [(episode, first) for episode, last in lasts for first in [*range(0, last, 8), last]]
    # A cache keeps the true frames of an episode's first three windows.
    assert sorted(seen) == [PER_EPISODE * episode + first for episode in range(len(LENGTHS)) for first in (0, 8, 16)]
