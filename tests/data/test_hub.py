"""Hugging Face names, resolved by its own client from a cache on disk, with no network."""

from pathlib import Path

import huggingface_hub.constants
import pytest

import jtrain
from jtrain.data.formats import hub

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def downloaded(tmp_path, monkeypatch):
    """Two commits of `owner/model`, whose files hold their commit's hash."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    files = {f"snapshots/{commit}/{name}": commit for commit in (OLD, NEW) for name in ("model.safetensors", "a.json")}
    for name, content in (files | {"refs/main": NEW, "refs/v1.0": OLD, "refs/refs/pr/1": OLD}).items():
        (file := tmp_path / "hub/models--owner--model" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)


@pytest.mark.parametrize(("pin", "commit"), [("", NEW), (f"@{OLD}", OLD), ("@v1.0", OLD), ("@refs/pr/1", OLD)])
def test_a_revision_chooses_the_commit_of_every_file(pin, commit):
    name = f"owner/model{pin}"
    assert Path(hub.weights_file(name)).read_text() == Path(hub.model_file(name, "a.json")).read_text() == commit


def test_a_missing_revision_is_an_error_and_never_the_latest():
    with pytest.raises(jtrain.InputError, match=r"owner/model@v2 is not a file.*the revision"):
        hub.weights_file("owner/model@v2")


def test_a_pinned_name_stays_a_name_in_a_config_and_a_path_with_an_at_sign_stays_a_path(tmp_path):
    assert jtrain.get_config("classify", {"init_from": "owner/model@v1.0"}).init_from == "owner/model@v1.0"
    (tmp_path / "runs").mkdir()
    assert not any(map(hub.is_repo_id, ["runs/model@v1", "absent/model@v1.safetensors", "owner/model@"]))
