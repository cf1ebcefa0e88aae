import errno

import huggingface_hub
import pytest
from data.media import write_files

from cosmos25 import InputError
from cosmos25.storage import hub as hub_calls

ADVICE = "check the spelling."


@pytest.fixture
def served(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_calls, "FIRST_WAIT_SECONDS", 0)
    hub.serve("lab/data", write_files(tmp_path, {"a.txt": "old"}), "dataset")
    return hub


def download(name="lab/data", **options):
    with hub_calls.failing_with(ADVICE):
        return huggingface_hub.snapshot_download(name, repo_type="dataset", **options)


def test_a_busy_hub_is_tried_again(served, tmp_path):
    served.faults = {"/api/datasets": [429, 503], "/resolve/": [500]}
    huggingface_hub.upload_file(path_or_fileobj=b"new", path_in_repo="b.txt", repo_id="lab/data", repo_type="dataset")
    download()
    assert (tmp_path / "b.txt").read_text() == "new"
    assert sorted(served.downloads) == ["a.txt", "b.txt"]
    assert not any(served.faults.values())


def test_a_commit_is_not_sent_twice(served):
    served.faults = {"/commit/": [502]}
    with pytest.raises(InputError, match="HTTP 502"), hub_calls.failing_with(ADVICE):
        huggingface_hub.upload_file(path_or_fileobj=b"new", path_in_repo="b", repo_id="lab/data", repo_type="dataset")
    assert sum("/commit/" in path for path in served.requests) == 1


@pytest.mark.parametrize(("fault", "cause"), [(500, "HTTP 500"), (429, "limiting the rate"), ("drop", "be reached")])
def test_the_real_cause_is_named(served, fault, cause):
    served.faults["/api/"] = fault
    with pytest.raises(InputError, match=cause) as stop:
        download()
    assert ADVICE not in str(stop.value)


def test_advice_is_for_a_wrong_name_and_not_for_a_full_disk(served):
    with pytest.raises(InputError, match=ADVICE):
        download("lab/typo")
    with pytest.raises(InputError, match="this machine: No space"), hub_calls.failing_with(ADVICE):
        raise OSError(errno.ENOSPC, "No space left on device")
