"""Write a release's fixtures into the current folder. Run it once, with its checkout and tests/ on PYTHONPATH.

Each run takes four steps. Its checkpoint of step 2 is kept to resume from, and metrics.jsonl has all four losses.
"""

from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from diffusers import CosmosTransformer3DModel
from frozen import COMMON_FLAGS, RUNS

import preprocess
from cosmos25.model import shapes
from cosmos25.model.miniature import MINIATURE_DIR

shapes.write_clips(Path("clips"), 5, seed=1, colours=["yellow"])
preprocess.main(preprocess.parse_args(["--dataset_name", "clips", "--output_dir", "cache"]))

# Full checkpoints of the miniature would take 10 MB each. This model shares its text projection, and so its cache.
miniature = CosmosTransformer3DModel.from_pretrained(MINIATURE_DIR / "transformer")
torch.manual_seed(0)
small = CosmosTransformer3DModel.from_config(miniature.config, num_layers=1, num_attention_heads=1)
small.crossattn_proj = miniature.crossattn_proj
small.register_to_config(_name_or_path="")
small.save_pretrained("small_model/transformer")

for name, (trainer_name, flags) in RUNS.items():
    AcceleratorState._reset_state(reset_partial_state=True)
    trainer = __import__(trainer_name)
    trainer.main(trainer.parse_args([*COMMON_FLAGS.split(), *flags.split(), "--output_dir", name]))
