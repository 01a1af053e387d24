"""Hugging Face names, resolved by its own client from a cache on disk, with no network."""

import re
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import pytest
from huggingface_hub import errors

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


def test_an_older_model_gives_its_pytorch_file_from_the_hub_or_a_folder(tmp_path):
    folder = tmp_path / f"hub/models--owner--model/snapshots/{OLD}"
    (folder / "pytorch_model.bin").write_text("pickled")
    assert Path(hub.weights_file("owner/model@v1.0")).read_text() == OLD
    (folder / "model.safetensors").unlink()
    assert Path(hub.weights_file("owner/model@v1.0")).read_text() == "pickled"
    assert Path(hub.model_weights(str(folder))).read_text() == "pickled"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.RemoteEntryNotFoundError, "is on Hugging Face, but has no model.safetensors or pytorch_model.bin"),
        (errors.GatedRepoError, "is a gated model. Ask for access at https://huggingface.co/owner/model,"),
        (errors.RepositoryNotFoundError, "Check the name, the revision and the connection"),
    ],
)
def test_each_refusal_of_the_hub_has_its_own_remedy(error, message, monkeypatch):
    refusal = error("refused", response=mock.MagicMock())
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=refusal))
    with pytest.raises(jtrain.InputError, match=message):
        hub.weights_file("owner/model@v1.0")


def test_every_name_in_a_shipped_config_is_pinned_to_a_commit():
    texts = [file.read_text() for file in (Path(__file__).parents[2] / "configs").glob("*.py")]
    names = [name for text in texts for name in re.findall(r'"([^"\s]+)"', text) if hub.is_repo_id(name)]
    assert names and [name for name in names if not re.search("@[0-9a-f]{40}$", name)] == []


def test_a_pinned_name_stays_a_name_in_a_config_and_a_path_with_an_at_sign_stays_a_path(tmp_path):
    assert jtrain.get_config("classify", {"init_from": "owner/model@v1.0"}).init_from == "owner/model@v1.0"
    (tmp_path / "runs").mkdir()
    assert not any(map(hub.is_repo_id, ["runs/model@v1", "absent/model@v1.safetensors", "owner/model@"]))
