import shutil

import pytest
from frozen import make_base

from cosmos25.model.files import MINIATURE_DIR


@pytest.fixture(autouse=True)
def in_a_copy(request, tmp_path, monkeypatch):
    """Work in a copy of the test module's release."""
    shutil.copytree(request.module.FROZEN, tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    make_base(MINIATURE_DIR)
