"""Run the trainers from tests: in this process, in forked ranks, or as real commands."""

import importlib
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file, save_file

from cosmos25 import InputError
from cosmos25.cli import startup
from cosmos25.storage.hub import retry_when_busy

ROOT = Path(__file__).parents[1]
LORA, FULL = "train_cosmos25_t2w_lora", "train_cosmos25_t2w"
SHAPE = ["--height", 32, "--width", 32, "--num_frames", 9]
FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}

# A rank forked from a server that has done the imports starts in a moment, not in ten seconds.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        LORA,
        FULL,
        "bitsandbytes",
        "torchao.optim",
    ]
)


def words(*flags):
    """Strings are split at spaces; anything else, such as a path or a list's items, is a word as it is."""
    split = (flag.split() if isinstance(flag, str) else flag if isinstance(flag, list) else [flag] for flag in flags)
    return [str(word) for part in split for word in part]


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def train(name, data, output, *flags):
    trainer = importlib.import_module(name)
    defaults = "--mixed_precision no --compile off --learning_rate 1e-3 --num_validation_videos 0"
    if not {"--max_train_steps", "--num_train_epochs", "--resume_from_checkpoint"} & set(words(*flags)):
        defaults += " --num_train_epochs 1"
    if not re.search("eval|episodes|early_stopping", " ".join(words(*flags))):  # Then the test is about something else.
        defaults += " --eval_fraction 0"
    reset_accelerate()
    try:
        trainer.main(trainer.parse_args(words(defaults, "--dataset_name", data, "--output_dir", output, *flags)))
    finally:
        reset_accelerate()
    return output


def open_data(*flags):
    """A LoRA run's `args` and `TrainingData`, as its `main` makes them."""
    trainer = importlib.import_module(LORA)
    args = trainer.parse_args(words("--mixed_precision no --dataset_name", *flags))

    class Opened(Exception):
        pass

    def stop(run, data, *method):
        raise Opened(data)

    reset_accelerate()
    with mock.patch("cosmos25.training.Validator", stop), pytest.raises(Opened) as opened:
        trainer.main(args)
    return args, opened.value.args[0]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_fork_server():
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # a server that has touched CUDA cannot be forked
        forkserver.ensure_running()


def run_rank(environment, log, prepare, arguments):
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare(importlib.import_module(arguments[0]))
    retry_when_busy()
    try:
        with torch.compiler.set_stance("force_eager"):  # torchao would compile its step once for each shape
            train(*arguments)
    except InputError as error:  # multiprocessing bypasses the hook that a script has
        startup.on_error(type(error), error, error.__traceback__)
        sys.exit(1)


def start(name, data, output, *flags, ranks=1, environment=None, prepare=None):
    """Real processes on the CPU, connected by gloo. `prepare(trainer)` runs first in each; see faults.py."""
    start_fork_server()
    shared = {"ACCELERATE_USE_CPU": "true"} | (environment or {})
    if ranks > 1:
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    processes = []
    for rank in range(ranks):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
        log = output.with_name(f"{output.name}.{rank}.log")
        process = FORKS.Process(target=run_rank, args=(shared | own, log, prepare, (name, data, output, *flags)))
        process.log = log
        process.start()
        processes.append(process)
    return processes


def finish(processes, status=0):
    """Wait, check every rank's exit status, and return what they printed."""
    try:
        for process in processes:
            process.join(300)
        statuses = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
    logs = [process.log.read_text() for process in processes]
    assert statuses == [status] * len(processes), "\n".join(logs)
    return logs


def command(*arguments, status=0, environment=None, cwd=ROOT):
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"cwd": cwd, "capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run(words(*arguments), env=os.environ | path | (environment or {}), **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def snapshot(folder):
    """Every file, the hidden ones too."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def column(run, key):
    return [line[key] for line in metrics(run) if key in line]


def history(run):
    """metrics.jsonl without its timings and memory."""
    return [{k: v for k, v in line.items() if "second" not in k and "memory" not in k} for line in metrics(run)]


def weights(run):
    files = [*run.glob("*.safetensors"), *run.glob("transformer/*.safetensors"), *run.glob("ema/**/*.safetensors")]
    assert files
    return {(str(file.relative_to(run)), key): tensor for file in files for key, tensor in load_file(file).items()}


def assert_identical(run, reference):
    assert history(run) == history(reference)
    torch.testing.assert_close(weights(run), weights(reference), rtol=0, atol=0)


def assert_equivalent(run, reference):
    """The same run but for the order of sums."""
    for key in ("step", "lr", "loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(column(run, key), column(reference, key), rtol=1e-4, atol=0)
    ours, theirs = weights(run), weights(reference)
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert (ours[key] - tensor).norm() <= 1e-4 * tensor.norm(), key


def with_other_weights(model, *parts):
    for part in parts:
        (file,) = (model / part).glob("*.safetensors")
        save_file({key: tensor * 0.9 for key, tensor in load_file(file).items()}, file.with_suffix(".new"))
        file.with_suffix(".new").replace(file)
    return model
