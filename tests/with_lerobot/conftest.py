"""Tests that run LeRobot's own code. A folder named `lerobot` would hide that package, as `tests` is on the path."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("lerobot") else ["*.py"]


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    from with_lerobot.recording import record

    return record(tmp_path_factory.mktemp("lerobot") / "recorded")
