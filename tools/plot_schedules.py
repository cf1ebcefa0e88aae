"""Draw docs/images/schedules.png from the schedules themselves."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from cosmos25.trainer_types import Settings
from cosmos25.training.schedules import make_nvidia_schedule

STEPS = 1000
CYCLES = {"warm_up_steps": [100, 50], "f_max": [1, 0.6], "f_min": [0.2, 0.1], "cycle_lengths": [500, 400]}
EXAMPLES: dict[str, dict[str, Any]] = {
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
        settings = Settings({"lr_scheduler": name, "lr_scheduler_kwargs": options})
        panel.plot(list(map(make_nvidia_schedule(settings, STEPS), range(STEPS + 1))))
        panel.set(title=name, xlabel="step")
    panels[0].set_ylabel("factor on the learning rate")
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "schedules.png")


if __name__ == "__main__":
    main()
