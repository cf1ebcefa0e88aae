"""Things to do to a trainer in a forked rank, before it starts. They live here because ranks import them by name."""

import hashlib
import importlib
import itertools
import os
import resource
import signal
import sys
import threading
import time

import torch
from torch.distributed.tensor import DTensor
from tqdm import tqdm

from cosmos25 import InputError
from cosmos25.training.ema import PowerEMA


def after_loss(trainer, act):
    loss = trainer.flow_matching_loss

    def wrapped(model, batch, args):
        result = loss(model, batch, args)
        act(model, batch, args)
        return result

    trainer.flow_matching_loss = wrapped


def is_last_rank():
    return int(os.getenv("RANK", "0")) == int(os.getenv("WORLD_SIZE", "1")) - 1


def in_step(step, batch, args):
    return torch.is_grad_enabled() and batch["step"][0] == step and (args.output_dir / "run.json").exists()


def signal_in_step(number, step, trainer, inherited=signal.SIG_DFL, seconds=60):
    """Once, and to one rank only, in a step that then lasts so long."""
    signal.signal(number, inherited)  # the tests themselves may run under nohup
    unsent = [number]

    def send(model, batch, args):
        if is_last_rank() and in_step(step, batch, args) and unsent:
            os.kill(os.getpid(), unsent.pop())
            time.sleep(seconds)

    after_loss(trainer, send)


def signal_inside_a_long_call(step, trainer):
    """Python's own handler cannot run until the call returns, as in a backward pass on a GPU."""

    def send(model, batch, args):
        if in_step(step, batch, args):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
            hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

    after_loss(trainer, send)


def signal_in_evaluation(step, trainer):
    def send(model, batch, args):
        if not torch.is_grad_enabled() and batch["step"][0] == step:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)

    after_loss(trainer, send)


def signal_while_the_bar_is_drawn(checkpoint, trainer):
    """tqdm then holds the lock that logging needs, and does not release it on an exception."""
    display = tqdm.display

    def send(bar, *arguments, **options):
        if checkpoint.name == f"checkpoint-{bar.n}" and not checkpoint.exists():
            os.kill(os.getpid(), signal.SIGTERM)
            while not checkpoint.exists():
                time.sleep(0.1)
        return display(bar, *arguments, **options)

    tqdm.display = send
    after_loss(trainer, lambda model, batch, args: time.sleep(0.1))  # tqdm draws no more often than this


def signal_before_rank_0_evaluates(step, trainer):
    """The last rank has then swapped its EMA in, and rank 0 has not."""
    from cosmos25.evaluation.trackers import Trackers

    Trackers.log_metrics = lambda self, line: line["step"] == step and time.sleep(60)
    swap = PowerEMA.swap
    swaps = itertools.count()

    def swap_and_send(ema):
        swap(ema)
        if is_last_rank() and next(swaps) == 2:  # Step 0's evaluation took two.
            os.kill(os.getpid(), signal.SIGTERM)

    PowerEMA.swap = swap_and_send


def signal_after(seconds, trainer):
    """Counted from the second step, wherever the run then is."""
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGTERM))
    after_loss(trainer, lambda model, batch, args: is_last_rank() and in_step(2, batch, args) and timer.start())


def crash_in_step(step, trainer):
    def crash(model, batch, args):
        if is_last_rank() and in_step(step, batch, args):
            raise RuntimeError("this rank's card fell off the bus")

    after_loss(trainer, crash)


def exit_in_step(step, trainer):
    after_loss(trainer, lambda model, batch, args: in_step(step, batch, args) and sys.exit(1))


def crash_while_showing_step(step, trainer):
    from cosmos25.evaluation.trackers import Trackers

    Trackers.log_metrics = lambda self, line: 1 / (line["step"] != step - 1)


def fill_disk_in_step(step, limit, trainer):
    def fill(model, batch, args):
        if in_step(step, batch, args):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    after_loss(trainer, fill)


def kill_at_file_operation(count, trainer):
    """SIGKILL just before the count-th open, rename or deletion inside a save."""
    left = [count]

    def audit(event, arguments):
        is_file_operation = event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree")
        if is_file_operation and any(part in str(arguments[:2]) for part in (".saving/checkpoint", ".discarded")):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def kill_soon(steps, trainer):
    """SIGKILL from a timer, `steps` step times into this start's third step; at the latest in its fifth."""
    measure, seen = trainer.training.gather_metrics, []

    def wrapped(*arguments):
        seen.append(time.monotonic())
        if len(seen) == 3:
            threading.Timer(steps * (seen[2] - seen[0]) / 2, os.kill, (os.getpid(), signal.SIGKILL)).start()
        if len(seen) == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return measure(*arguments)

    trainer.training.gather_metrics = wrapped


def report_parallelism(trainer):
    """Print what is really in force, for the test to read."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def spy(query, *others, **options):
        print(f"heads={query.shape[1]}", file=sys.stderr)
        return attend(query, *others, **options)

    def report(model, batch, args):
        sharded = all(isinstance(parameter, DTensor) for parameter in model.parameters())
        world = torch.distributed.get_world_size()
        print(f"world={world} sharded={sharded} ddp={hasattr(model, 'no_sync')}", file=sys.stderr)

    torch.nn.functional.scaled_dot_product_attention = spy
    after_loss(trainer, report)


def report_input_types(trainer):
    """Print the types in which sigma and the rotary tables reach the modules that use them."""

    def report(module, inputs, options):
        if type(module).__name__ == "Timesteps":
            print(f"sigma={inputs[0].dtype}", file=sys.stderr)
        if type(module).__name__.endswith("CosmosTransformerBlock"):
            stock_tables = (each[0] for each in inputs if isinstance(each, tuple))
            cos = options["tuned"].shared.cos if "tuned" in options else next(stock_tables)
            print(f"rotary={cos.dtype}", file=sys.stderr)

    call = torch.nn.Module._call_impl  # A global hook would make the tuned forward step aside.

    def reporting(module, *inputs, **options):
        report(module, inputs, options)
        return call(module, *inputs, **options)

    torch.nn.Module._call_impl = reporting


def kill_in_later_videos(trainer):
    from cosmos25.evaluation.videos import ValidationVideos

    make = ValidationVideos.make
    ValidationVideos.make = lambda self, step, model: (
        os.kill(os.getpid(), signal.SIGKILL) if step else make(self, step, model)
    )


def fail_inside_later_videos(trainer):
    """On one rank, between two of a sharded forward pass's collectives."""
    has_trained = []
    after_loss(trainer, lambda model, batch, args: in_step(2, batch, args) and has_trained.append(True))

    def crash(module, inputs, output):
        if is_last_rank() and has_trained and not torch.is_grad_enabled() and "Block" in type(module).__name__:
            raise torch.OutOfMemoryError("no room for this video")

    torch.nn.modules.module.register_module_forward_hook(crash)


def crash_while_loading_step(step, trainer, kind=InputError):
    load = trainer.load_sample

    def damaged(cache, row, rng, args):
        if row["step"] == step and "sigma" not in row and is_last_rank() and (args.output_dir / "run.json").exists():
            raise kind("a cache file has gone")
        return load(cache, row, rng, args)

    trainer.load_sample = damaged


def refuse_on_the_last_rank(target, spared_calls, trainer):
    """`target` is a function of the trainer, or MODULE:NAME of the package."""
    module, _, name = target.rpartition(":")
    owner = importlib.import_module(module) if module else trainer
    function, calls = getattr(owner, name), itertools.count()

    def refusing(*arguments, **options):
        if is_last_rank() and next(calls) >= spared_calls:
            raise InputError("this rank alone cannot")
        return function(*arguments, **options)

    setattr(owner, name, refusing)


def part_ways(trainer):
    from cosmos25 import ranks
    from cosmos25.training import validator

    if is_last_rank():
        check = validator.check_validation_data
        validator.check_validation_data = lambda *given: ranks.on_main(int) or check(*given)
