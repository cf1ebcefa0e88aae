"""Diffusers' and NVIDIA's schedules. Each is a factor on the learning rate, given n, the steps already taken."""

import json
import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
from diffusers.optimization import SchedulerType, get_scheduler

from cosmos25.errors import InputError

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


def cyclic(decay: Callable[[float], float], **settings: float | list[float]) -> Schedule:
    """A setting is a list with one entry a cycle, or one number for all cycles."""
    counts = {len(value) for value in settings.values() if isinstance(value, list)} or {1}
    if len(counts) > 1 or 0 in counts:
        raise InputError("the lists in --lr_scheduler_kwargs must be equally long, with one entry for each cycle")
    keys = ("warm_up_steps", "f_start", "f_max", "f_min", "cycle_lengths")
    values = [settings[key] for key in keys]
    columns = [value if isinstance(value, list) else [value] * max(counts) for value in values]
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


def make_schedule(args: Namespace) -> Schedule:
    return schedule_for(args, args.max_train_steps, args.global_batch_size)


def depends_on_length(args: Namespace) -> bool:
    """Whether the schedule ends with the run, so that lengthening the run would change it."""
    last = args.max_train_steps
    if not last:
        return False
    longer = schedule_for(args, 2 * last + 1, args.global_batch_size)
    return make_schedule(args)(last) != longer(last)


def check_schedule(args: Namespace, total_steps: int, global_batch_size: int) -> None:
    """Diffusers fails on a bad setting only when it comes to use it."""
    name = args.lr_scheduler
    steps = (0, 1, args.lr_warmup_steps + 1, total_steps // 2, total_steps)
    try:
        schedule = schedule_for(args, total_steps, global_batch_size)
        factors = [schedule(step) for step in steps]
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"cannot make the schedule {name} ({error}): check --lr_warmup_steps and --lr_scheduler_kwargs"
        ) from error
    for factor in factors:
        if not isinstance(factor, int | float) or not 0 <= factor < 1e30:
            raise InputError(
                f"the schedule {name} multiplies the learning rate by {factor}: check --lr_scheduler_kwargs"
            )


def schedule_for(args: Namespace, total_steps: int, global_batch_size: int) -> Schedule:
    if args.lr_scheduler in DIFFUSERS_SCHEDULES:
        return diffusers_schedule(args, total_steps)
    return nvidia_schedule(args, total_steps, global_batch_size)


def diffusers_schedule(args: Namespace, total_steps: int) -> Schedule:
    name = args.lr_scheduler
    check_keys(args, [DIFFUSERS_SETTINGS[name]] if name in DIFFUSERS_SETTINGS else [])  # Diffusers ignores others.
    if name == "piecewise_constant" and args.lr_warmup_steps:
        raise InputError("piecewise_constant has no warm-up: drop --lr_warmup_steps, and add steps to step_rules")
    scheduler = get_scheduler(
        "constant_with_warmup" if name == "constant" else name,  # or the warm-up would be ignored
        torch.optim.SGD([torch.zeros(1)], args.learning_rate),  # Diffusers wants an optimizer, and we only the formula.
        num_warmup_steps=args.lr_warmup_steps,
        num_training_steps=total_steps,
        **args.lr_scheduler_kwargs,
    )
    return scheduler.lr_lambdas[0]


def nvidia_schedule(args: Namespace, total_steps: int, global_batch_size: int) -> Schedule:
    warm_up = {"warm_up_steps": args.lr_warmup_steps}
    cosine = warm_up | {"decay_steps": total_steps, "min_lr": 0.0}
    cycle = warm_up | {"f_start": 1e-6, "f_max": 1.0, "f_min": 0.0, "cycle_lengths": total_steps}
    tero = {
        "formula": "poly",
        "poly_exp": 0.5,
        "ref_samples": 70000 / 1024 * global_batch_size,
        "max_lr_ratio": 1.0,
        "min_lr_ratio": 0.0,
        "rampup_samples": args.lr_warmup_steps * global_batch_size,
        "rampdown_samples": 0,
        "total_samples": total_steps * global_batch_size,
    }
    schedules: dict[str, tuple[Callable[..., Schedule], dict]] = {
        "warmup_lambda": (warmup_lambda, warm_up),
        "warmup_cosine": (partial(warmup_cosine, base_lr=args.learning_rate), cosine),
        "lambda_cosine": (partial(cyclic, half_cosine), cycle),
        "lambda_linear": (partial(cyclic, straight_line), cycle),
        "tero_poly": (partial(tero_poly, global_batch_size), tero),
    }
    if args.lr_scheduler not in schedules:
        names = ", ".join([*DIFFUSERS_SCHEDULES, *schedules])
        raise InputError(f"no schedule {args.lr_scheduler!r}: choose --lr_scheduler from {names}")
    make, defaults = schedules[args.lr_scheduler]
    check_keys(args, list(defaults))
    given = args.lr_scheduler_kwargs
    for key, value in given.items():
        numbers = value if isinstance(value, list) and defaults is cycle else [value]
        if key != "formula" and not all(type(number) in (int, float) and 0 <= number < math.inf for number in numbers):
            raise InputError(f"{key} in --lr_scheduler_kwargs must be a number from 0 up, not {json.dumps(value)}")
    if args.lr_warmup_steps and given.keys() & {"warm_up_steps", "rampup_samples"}:
        raise InputError("the warm-up is set both by --lr_warmup_steps and in --lr_scheduler_kwargs: keep one")
    return make(**defaults | given)


def check_keys(args: Namespace, known: list[str]) -> None:
    given = args.lr_scheduler_kwargs
    if not isinstance(given, dict) or given.keys() - known:
        raise InputError(
            f"--lr_scheduler {args.lr_scheduler} takes {', '.join(known) or 'nothing'} in --lr_scheduler_kwargs,"
            f" not {json.dumps(given)}"
        )
