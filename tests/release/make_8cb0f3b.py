"""Write release 8cb0f3b's fixtures into the current folder. Run it once, with its checkout and tests/ on PYTHONPATH.

Of most runs only the losses are kept. The world model is kept as it stood after two steps of its four.
"""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import av
import numpy as np
from frozen import (
    CONTROLLED_VIDEO_FLAGS,
    LORA,
    ROBOT,
    ROBOT_CACHE_FLAGS,
    SIMULATOR_COLUMNS,
    SIMULATOR_FLAGS,
    SIMULATOR_RUNS,
    documented_edit,
    edited,
    make_base,
)
from robots import write_robot
from runs import column, reset_accelerate, words

import cosmos25
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.storage.video_writer import write_mp4

checkout = Path(cosmos25.__file__).parents[1]


def run(script, *flags, edit=None):
    path = checkout / f"{script}.py"
    if edit:
        source = edited(path.read_text(), documented_edit(Path("editing.md"), edit))
        path = Path("mine.py")
        path.write_text(source)
    sys.argv[1:] = words(*flags)
    reset_accelerate()
    runpy.run_path(str(path), run_name="__main__")


shutil.copy(checkout / "docs/editing.md", ".")
pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
programs = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in pages}
Path("programs.json").write_text(json.dumps({name: each for name, each in programs.items() if each}, indent=1))

write_robot(Path(ROBOT), episodes=4)
rows = [json.loads(line) for line in Path(ROBOT, "metadata.jsonl").read_text().splitlines()]
for number, row in enumerate(rows):
    states = np.r_[[[0, 0, 0]], np.cumsum(row["action"], axis=0)] / 100
    row |= {"state": states.tolist(), "reward": states[1:, 0].tolist()}
    video = Path(ROBOT, row["file_name"])
    np.save(video.with_suffix(".mask.npy"), np.tile(np.arange(32) < 8 * (number + 1), (32, 1)))
    with av.open(video) as container:
        negative = [255 - frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    write_mp4(video.with_suffix(".control.mp4"), negative)
Path(ROBOT, "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
run("preprocess", ROBOT_CACHE_FLAGS)

make_base(MINIATURE_DIR)
losses = {}
for name, (trainer, flags, edit) in SIMULATOR_RUNS.items():
    run(trainer, SIMULATOR_FLAGS, flags, "--output_dir scratch", edit=edit)
    losses[name] = {key: column(Path("scratch"), key) for key in SIMULATOR_COLUMNS}
    shutil.rmtree("scratch")
Path("losses.json").write_text(json.dumps(losses, indent=1))
half = SIMULATOR_FLAGS.replace("--max_train_steps 4", "--max_train_steps 2")
run(LORA, half, SIMULATOR_RUNS["world"][1], "--output_dir world")

flags = "--weights world --pretrained_model_name_or_path base --num_inference_steps 2 --output_dir replay"
run("generate", flags, f"--dataset_name {ROBOT} --episode 1")

flags = f"--dataset_name {ROBOT} --aligned_column control --height 32 --width 32 --num_frames 9 --rank 2"
flags += " --pretrained_model_name_or_path base --max_train_steps 4 --learning_rate 0.05 --output_dir controlled"
run(LORA, flags, edit="A control video")
for folder in ("cache", "checkpoint-4"):
    shutil.rmtree(Path("controlled", folder))
run("generate", CONTROLLED_VIDEO_FLAGS, "--output_dir controlled_video")

shutil.rmtree("base")
for script in [Path("mine.py"), *Path().glob("*/trainer-*.py")]:
    script.unlink()
