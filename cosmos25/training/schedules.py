"""NVIDIA's learning-rate schedules. Each is a factor on the base rate, given n, the optimiser steps already taken."""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from diffusers.optimization import SchedulerType

from cosmos25.errors import InputError
from cosmos25.trainer_types import Record, Settings

Schedule = Callable[[int], float]
DIFFUSERS_SCHEDULES = [kind.value for kind in SchedulerType]
DIFFUSERS_SETTINGS = {"cosine_with_restarts": "num_cycles", "polynomial": "power", "piecewise_constant": "step_rules"}


def half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def straight_line(progress: float) -> float:
    return 1 - progress


def warmup_lambda(warm_up_steps: int) -> Schedule:
    return lambda n: (n + 1) / warm_up_steps if n < warm_up_steps else 1.0


def warmup_cosine(warm_up_steps: int, decay_steps: int, min_lr: float, base_lr: float) -> Schedule:
    if decay_steps <= warm_up_steps or min_lr >= base_lr:
        raise InputError("warmup_cosine needs decay_steps above the warm-up, and min_lr below --learning_rate")
    return cyclic(
        half_cosine, warm_up_steps=warm_up_steps, cycle_lengths=decay_steps, f_start=0, f_max=1, f_min=min_lr / base_lr
    )


def cyclic(decay: Callable[[float], float], **settings: Any) -> Schedule:
    """A setting is a list with one entry a cycle, or one number for all cycles."""
    counts = {len(value) for value in settings.values() if isinstance(value, list)} or {1}
    if len(counts) > 1 or 0 in counts:
        raise InputError("the lists in --lr_scheduler_kwargs must be equally long, with one entry for each cycle")
    keys = ("warm_up_steps", "f_start", "f_max", "f_min", "cycle_lengths")
    columns = [value if isinstance(value := settings[key], list) else [value] * max(counts) for key in keys]
    cycles = list(zip(*columns, strict=True))
    if any(length <= warm_up for warm_up, *_, length in cycles):
        raise InputError("each of cycle_lengths (by default the run's length) must be above its warm_up_steps")

    def factor(n: int) -> float:
        for warm_up, f_start, f_max, f_min, length in cycles:
            if n < warm_up:
                return f_start + (f_max - f_start) * n / warm_up
            if n <= length:
                return f_min + (f_max - f_min) * decay((n - warm_up) / (length - warm_up))
            n -= length
        return f_min  # past the last cycle, hold its last value

    return factor


def tero_poly(
    batch: int,
    formula: str,
    poly_exp: float,
    ref_samples: float,
    max_lr_ratio: float,
    min_lr_ratio: float,
    rampup_samples: float,
    rampdown_samples: float,
    total_samples: float,
) -> Schedule:
    if formula not in ("poly", "constant") or not ref_samples or min_lr_ratio > max_lr_ratio:
        raise InputError(
            'tero_poly needs formula "poly" or "constant", ref_samples above 0, and min_lr_ratio <= max_lr_ratio'
        )

    def factor(n: int) -> float:
        seen = n * batch
        value = max(seen / ref_samples, 1e-8) ** -poly_exp if formula == "poly" else 1.0
        value = max(min(value, max_lr_ratio), min_lr_ratio)
        if seen < rampup_samples:
            value *= seen / rampup_samples
        if rampdown_samples and seen > total_samples - rampdown_samples:
            value *= max(total_samples - seen, 0) / rampdown_samples
        return value

    return factor


def check_schedule(settings: Settings, total_steps: int, schedule_for: Callable[[int], Schedule]) -> None:
    """Try a trainer's `make_schedule`. Diffusers ignores settings that it has no use for, and fails late on others."""
    name, given = settings.lr_scheduler, settings.lr_scheduler_kwargs
    if name in DIFFUSERS_SCHEDULES and (not isinstance(given, dict) or given.keys() - {DIFFUSERS_SETTINGS.get(name)}):
        known = DIFFUSERS_SETTINGS.get(name, "nothing")
        raise InputError(f"--lr_scheduler {name} takes {known} in --lr_scheduler_kwargs, not {json.dumps(given)}")
    if name == "piecewise_constant" and settings.lr_warmup_steps:
        raise InputError(
            "--lr_scheduler piecewise_constant has no warm-up: drop --lr_warmup_steps, and add steps to step_rules"
        )
    try:
        schedule = schedule_for(total_steps)
        factors = [schedule(step) for step in (0, 1, settings.lr_warmup_steps + 1, total_steps // 2, total_steps)]
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"cannot make the schedule {name} ({error}): check --lr_warmup_steps and --lr_scheduler_kwargs"
        ) from error
    if bad := [factor for factor in factors if not (isinstance(factor, int | float) and 0 <= factor < 1e30)]:
        raise InputError(f"the schedule {name} multiplies the learning rate by {bad[0]}: check --lr_scheduler_kwargs")


def make_nvidia_schedule(settings: Settings, total_steps: int) -> Schedule:
    name, given = settings.lr_scheduler, settings.lr_scheduler_kwargs
    batch = settings.global_batch_size  # 1 while the flags are first checked
    warm_up = {"warm_up_steps": settings.lr_warmup_steps}
    cycle = warm_up | {"f_start": 1e-6, "f_max": 1.0, "f_min": 0.0, "cycle_lengths": total_steps}
    tero = {"formula": "poly", "poly_exp": 0.5, "ref_samples": 70000 / 1024 * batch}
    tero |= {"max_lr_ratio": 1.0, "min_lr_ratio": 0.0, "rampup_samples": settings.lr_warmup_steps * batch}
    tero |= {"rampdown_samples": 0, "total_samples": total_steps * batch}
    schedules: dict[str, tuple[Callable[..., Schedule], Record]] = {
        "warmup_lambda": (warmup_lambda, warm_up),
        "warmup_cosine": (
            partial(warmup_cosine, base_lr=settings.learning_rate),
            warm_up | {"decay_steps": total_steps, "min_lr": 0.0},
        ),
        "lambda_cosine": (partial(cyclic, half_cosine), cycle),
        "lambda_linear": (partial(cyclic, straight_line), cycle),
        "tero_poly": (partial(tero_poly, batch), tero),
    }
    if name not in schedules:
        raise InputError(f"no schedule {name!r}: choose from {', '.join([*DIFFUSERS_SCHEDULES, *schedules])}")
    make, defaults = schedules[name]
    if not isinstance(given, dict) or given.keys() - defaults.keys():
        raise InputError(
            f"--lr_scheduler {name} takes {', '.join(defaults)} in --lr_scheduler_kwargs, not {json.dumps(given)}"
        )
    for key, value in given.items():
        numbers = value if isinstance(value, list) and defaults is cycle else [value]
        if key != "formula" and not all(type(number) in (int, float) and 0 <= number < math.inf for number in numbers):
            raise InputError(f"{key} in --lr_scheduler_kwargs must be a number from 0 up, not {json.dumps(value)}")
    if settings.lr_warmup_steps and given.keys() & {"warm_up_steps", "rampup_samples"}:
        raise InputError("the warm-up is set both by --lr_warmup_steps and in --lr_scheduler_kwargs: keep one")
    return make(**defaults | given)
