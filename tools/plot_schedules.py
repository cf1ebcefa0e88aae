"""Draw docs/images/schedules.png from the schedules themselves."""

from argparse import Namespace
from pathlib import Path

from matplotlib.figure import Figure

from cosmos25.training.schedules import nvidia_schedule

STEPS = 1000
CYCLES = {"warm_up_steps": [100, 50], "f_max": [1, 0.6], "f_min": [0.2, 0.1], "cycle_lengths": [500, 400]}
EXAMPLES: dict[str, dict] = {
    "warmup_lambda": {"warm_up_steps": 100},
    "warmup_cosine": {"warm_up_steps": 100, "decay_steps": 900, "min_lr": 0.1},
    "lambda_linear": CYCLES,
    "lambda_cosine": CYCLES,
    "tero_poly": {"ref_samples": 200, "rampup_samples": 100, "rampdown_samples": 200},
}


def main() -> None:
    figure = Figure(figsize=(12, 2.4), layout="constrained")
    panels = figure.subplots(1, len(EXAMPLES), sharey=True, squeeze=False)[0]
    for panel, (name, options) in zip(panels, EXAMPLES.items(), strict=True):
        args = Namespace(lr_scheduler=name, lr_scheduler_kwargs=options, lr_warmup_steps=0, learning_rate=1.0)
        panel.plot(list(map(nvidia_schedule(args, STEPS, global_batch_size=1), range(STEPS + 1))))
        panel.set(title=name, xlabel="step")
    panels[0].set_ylabel("factor on the learning rate")
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "schedules.png")


if __name__ == "__main__":
    main()
