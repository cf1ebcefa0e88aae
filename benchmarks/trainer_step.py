"""Time the LoRA trainer's real step beside a plain loop with compiled blocks, where the time is the host's.

    OMP_NUM_THREADS=1 python benchmarks/trainer_step.py [trainer flags]

The model is the miniature with 28 blocks and random weights, and a clip has 8 tokens. The two steps take turns. The
trainer's is all that it does between two batches: also loading, logging and the checks, which the plain loop lacks.
"""

import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import train_cosmos25_t2w_lora as trainer

# isort: split
import torch
from diffusers import CosmosTransformer3DModel

from cosmos25.checkup.measuring import cpu_time
from cosmos25.checkup.steps import NARROW
from cosmos25.model import shapes
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.training import MicroBatch, TrainingData, loss_terms
from cosmos25.training.data.training_data import Step
from cosmos25.training.run import TrainState

STEPS, WARM_UP = 110, 10


def write_model(folder: Path) -> None:
    shutil.copytree(MINIATURE_DIR, folder, ignore=shutil.ignore_patterns("transformer"))
    config = CosmosTransformer3DModel.load_config(MINIATURE_DIR / "transformer") | NARROW
    config |= {"num_layers": 28, "encoder_hidden_states_channels": NARROW["text_embed_dim"]}
    CosmosTransformer3DModel.from_config(config).save_pretrained(folder / "transformer")


class PlainLoop:
    def __init__(self, folder: Path, args: trainer.Args) -> None:
        self.model, self.args = CosmosTransformer3DModel.from_pretrained(folder / "transformer").train(), args
        self.model.register_to_config(use_crossattn_projection=False)
        trainer.add_adapter(self.model, args)
        if args.gradient_checkpointing in ("selective", "full"):
            self.model.enable_gradient_checkpointing()
        for block in self.model.transformer_blocks:
            block.compile()
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, fused=True)

    def step(self, batch: trainer.Batch) -> float:
        loss = loss_terms(self.model, trainer.flow_matching_loss(self.model, batch, self.args), batch)["loss"].mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def main(folder: Path) -> None:
    write_model(folder / "model")
    shapes.write_clips(folder / "clips", 8, seed=0)
    flags = f"--height 32 --width 32 --num_frames 5 --rank 4 --compile on --eval_fraction 0 --max_train_steps {STEPS}"
    paths = {"pretrained_model_name_or_path": "model", "dataset_name": "clips", "output_dir": "run"}
    args = trainer.parse_args([*flags.split(), *(f"--{k}={folder / v}" for k, v in paths.items()), *sys.argv[1:]])
    plain = PlainLoop(folder / "model", args)
    trainer_steps = TrainingData.steps
    marks: list[float] = []

    def take_turns(data: TrainingData, state: TrainState) -> Iterator[Step]:
        batches: list[MicroBatch] = []
        steps = trainer_steps(data, state)
        while True:
            marks.append(cpu_time())
            for micro_batch in batches:
                plain.step(micro_batch.batch)
            marks.append(cpu_time())
            if not (step := next(steps, None)):
                return
            batches = step.micro_batches
            yield step

    with mock.patch.object(TrainingData, "steps", take_turns):
        trainer.main(args)
    spans = [1000 * (later - earlier) for earlier, later in zip(marks, marks[1:], strict=False)][2 * WARM_UP :]
    for name, times in (("plain, compiled", spans[::2]), ("the trainer", spans[1::2])):
        low, median, high = statistics.quantiles(times)
        speed = statistics.median(spans[::2]) / median
        print(f"{name}: {median:.1f} ms of CPU (quartiles {low:.1f} and {high:.1f}), {speed:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
