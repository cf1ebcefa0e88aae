"""Write release e3b3607's fixtures into the current folder. Run it once, with its checkout and tests/ on PYTHONPATH.

The folder must hold use_world_model.py. Of most runs only the losses are kept.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
from frozen import CACHE_FLAGS, FROZEN_COLUMNS, WORLD_FLAGS, WORLD_RUNS, documented_edit, edited, make_base
from robots import write_robot
from runs import column, reset_accelerate

import preprocess
from cosmos25.model.miniature import MINIATURE_DIR

checkout = Path(preprocess.__file__).parent

write_robot(Path("episodes"), episodes=4)
for number, video in enumerate(sorted(Path("episodes").glob("*.mp4"))):
    np.save(video.with_suffix(".mask.npy"), np.tile(np.arange(32) < 8 * (number + 1), (32, 1)))
preprocess.main(preprocess.parse_args(CACHE_FLAGS.split()))

make_base(MINIATURE_DIR)
losses = {}
for name, (trainer, flags, edit) in WORLD_RUNS.items():
    changes = documented_edit(checkout / "docs/editing.md", edit) if edit else []
    Path("mine.py").write_text(edited((checkout / f"{trainer}.py").read_text(), changes))
    sys.argv[1:] = [*WORLD_FLAGS.split(), *flags.split(), "--output_dir", name]
    reset_accelerate()
    runpy.run_path("mine.py", run_name="__main__")
    losses[name] = {key: column(Path(name), key) for key in FROZEN_COLUMNS}
    if name != "world":
        shutil.rmtree(name)
Path("losses.json").write_text(json.dumps(losses, indent=1))
np.savez_compressed("frames.npz", **runpy.run_path("use_world_model.py")["frames"])
shutil.rmtree("base")
Path("mine.py").unlink()
