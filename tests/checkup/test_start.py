"""What happens before a script's own work: the library check, Ctrl-C, and installing beside a user's torch."""

import logging
import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
from packaging.version import Version

from cosmos25 import InputError
from cosmos25.cli import libraries

ROOT = Path(__file__).parents[2]


def pretend_installed(folder, name, version):
    (folder / f"{name}-{version}.dist-info").mkdir()
    (folder / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def python(*words, path):
    environment = os.environ | {"PYTHONPATH": f"{path}{os.pathsep}{ROOT}"}
    return subprocess.run([*words], env=environment, capture_output=True, text=True, timeout=120)


def test_only_a_version_that_is_known_to_break_is_refused(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv(libraries.OVERRIDE, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    pretend_installed(tmp_path, "torch", "2.6.0a0+ecf3bae40a.nv25.1")
    pretend_installed(tmp_path, "pandas", "2.0.0")
    libraries.check_versions()
    assert "continuing: torch 2.6.0a0+ecf3bae40a.nv25.1, pandas 2.0.0" in caplog.text
    pretend_installed(tmp_path, "diffusers", "0.38.0")
    os.utime(tmp_path, (0, 0))  # the finder caches a listing by the folder's time
    with pytest.raises(InputError, match=r"save a LoRA in diffusers 0.38.0. Run `pip install 'diffusers>=0.39.0'`"):
        libraries.check_versions()
    monkeypatch.setenv(libraries.OVERRIDE, "1")
    libraries.check_versions()


def test_no_floor_is_known_to_break():
    floors = {needed.name: Version(next(iter(needed.specifier)).version) for needed in libraries.requirements()}
    assert all(floors[name] >= Version(first) for name, (first, _) in libraries.KNOWN_TO_BREAK.items())


def test_bitsandbytes_neither_prints_nor_downloads_at_import(tmp_path, monkeypatch, caplog):
    (tmp_path / "kernels.py").write_text("raise SystemExit('downloaded')")
    (tmp_path / "bitsandbytes.py").write_text(
        "import logging\ntry:\n    import kernels\nexcept ImportError:\n"
        "    logging.getLogger('bitsandbytes.backends.cpu.ops').warning('Failed to load')\n    TRIED = True"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("bitsandbytes", "kernels"):
        monkeypatch.setitem(sys.modules, name, None)  # so that undoing restores what was there, or nothing
        monkeypatch.delitem(sys.modules, name)
    logging.getLogger("bitsandbytes").setLevel(logging.NOTSET)
    libraries.import_bitsandbytes_quietly()
    assert sys.modules["bitsandbytes"].TRIED and "kernels" not in sys.modules and not caplog.text


START = "from cosmos25.cli import startup\nstartup.install_error_hooks()\n"
INTERRUPTS = {
    "at work": "interrupt()",
    "wrapped by a library": "try:\n    interrupt()\nexcept BaseException:\n    raise ImportError('failed')",
    "in a finaliser": "class Held:\n    def __del__(self):\n        interrupt()\nHeld()",
    "at exit": "import atexit\natexit.register(interrupt)",
    "swallowed by an import": "with startup.leaving_at_once(), contextlib.suppress(BaseException):\n    interrupt()",
}


@pytest.mark.parametrize("when", INTERRUPTS)
def test_ctrl_c_ends_a_script_with_130_and_no_traceback(tmp_path, when):
    start = "import contextlib, signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    start += START + "interrupt = lambda: signal.raise_signal(signal.SIGINT)\n"
    (tmp_path / "script.py").write_text(start + INTERRUPTS[when])
    done = python(sys.executable, tmp_path / "script.py", path=tmp_path)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


def test_any_other_error_keeps_its_traceback(tmp_path):
    (tmp_path / "script.py").write_text(START + "1 / 0")
    done = python(sys.executable, tmp_path / "script.py", path=tmp_path)
    assert done.returncode == 1 and "Traceback" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("script", ["preprocess.py", "generate.py", "train_cosmos25_t2w_lora.py"])
def test_ctrl_c_during_the_real_imports(script):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    command = [sys.executable, "-X", "importtime", ROOT / script, "--help"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as process:
        next(line for line in process.stderr if line.rstrip().endswith(" torch.version"))
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        output = process.stderr.read()
    assert process.returncode == 130 and "Traceback" not in output


PROGRAM = """
import gc, sys
import huggingface_hub
from huggingface_hub.utils._http import default_client_factory

own_client, finders = default_client_factory(), list(sys.meta_path)
huggingface_hub.set_client_factory(lambda: own_client)
import cosmos25
assert sys.meta_path == finders
import export, generate, preprocess, train_cosmos25_t2w, train_cosmos25_t2w_lora

try:
    cosmos25.WorldModel.from_pretrained("nowhere")
except cosmos25.InputError as error:
    assert not isinstance(error, SystemExit)
assert huggingface_hub.get_session() is own_client and "request" not in vars(own_client)
assert sys.excepthook is sys.__excepthook__ and sys.unraisablehook is sys.__unraisablehook__
assert gc.isenabled() and gc.get_freeze_count() < 1000
print("unchanged")
cosmos25.WorldModel.from_pretrained("nowhere")
"""


@pytest.mark.slow
def test_a_program_keeps_its_hooks_and_its_hub_client_and_gets_a_traceback_for_bad_input(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = python(sys.executable, tmp_path / "program.py", path=tmp_path)
    assert done.stdout == "unchanged\n", done.stderr
    assert "Traceback" in done.stderr and "InputError" in done.stderr.splitlines()[-1]


def test_bad_input_ends_a_script_with_one_line(tmp_path):
    (tmp_path / "script.py").write_text(START + "import cosmos25\nraise cosmos25.InputError('no such clip')")
    done = python(sys.executable, tmp_path / "script.py", path=tmp_path)
    assert (done.returncode, done.stderr) == (1, "error: no such clip\n")


def test_a_new_environment_uses_the_torch_that_is_there(tmp_path):
    (image := tmp_path / "image").mkdir()
    pretend_installed(image, "torch", "2.9.1+cu126")
    venv.create(tmp_path / "new")
    pins = python(sys.executable, "-S", ROOT / "tools/share_torch.py", tmp_path / "new", path=image)
    assert pins.stdout.split() == ["torch==2.9.1+cu126"]
    ask = "import importlib.metadata as m; print(m.version('torch'))"
    assert python(tmp_path / "new/bin/python", "-c", ask, path=tmp_path).stdout == "2.9.1+cu126\n"
    assert python(sys.executable, "-S", ROOT / "tools/share_torch.py", tmp_path / "new", path=tmp_path).stdout == "\n"
