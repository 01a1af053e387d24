"""Finding pretrained weights, from a local path or a Hugging Face name such as timm/resnet18.a1_in1k.

A name may end in `@REVISION`: a commit, a tag or a branch.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

from jtrain.errors import InputError

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
"""Older models have only the second. It is read without running what it holds."""


def is_repo_id(source: str | None) -> bool:
    """Return whether `source` is a Hugging Face name, `owner/model` or `owner/model@revision`, rather than a path.

    If `owner` exists locally, `source` counts as a path, so that a mistyped path is never sent to Hugging Face.
    """
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@\w[\w./-]*)?", source or "")
    return bool(
        match and not os.path.exists(match[1]) and not match[0].endswith((".pth", ".pt", ".tar", ".safetensors"))
    )


def weights_file(source: str) -> str:
    """Return the path of a weights file. Given a name, download the file into Hugging Face's cache if needed."""
    return model_weights(source) if is_repo_id(source) else os.path.expanduser(source)


def model_weights(source: str) -> str:
    """Return the path of a model's weights, given the model's folder or its name."""
    return model_file(source, *_WEIGHTS)


def model_file(source: str, *names: str) -> str:
    """Return the path of the first of these files that a model has, given the model's folder or its name."""
    if is_repo_id(source):
        return _download(source, names)
    for name in names:
        path = os.path.join(os.path.expanduser(source), name)
        if os.path.isfile(path):
            return path
    raise InputError(f"{source} is neither a name such as owner/model, nor a folder that holds {' or '.join(names)}.")


def _download(source: str, names: Sequence[str]) -> str:
    import huggingface_hub
    from huggingface_hub import errors

    repo, _, revision = source.partition("@")
    pin: dict[str, Any] = {"revision": revision} if revision else {}
    absences: list[Exception] = []
    for name in names:
        try:
            return huggingface_hub.hf_hub_download(repo, name, **pin)
        except errors.EntryNotFoundError as error:  # Without a connection, the next may still be in the client's cache.
            absences.append(error)
        except errors.GatedRepoError as error:
            raise InputError(
                f"{source} is a gated model. Ask for access at https://huggingface.co/{repo}, and log in with "
                "`hf auth login` or set HF_TOKEN."
            ) from error
        except Exception as error:  # The client passes on the errors of its HTTP library.
            raise _failed(source, name, error) from error
    for absence in absences:
        if not isinstance(absence, errors.RemoteEntryNotFoundError):
            raise _failed(source, " or ".join(names), absence) from absence
    raise InputError(
        f"{source} is on Hugging Face, but has no {' or '.join(names)}. Name a model that has, or the path of a file."
    )


def _failed(source: str, name: str, error: Exception) -> InputError:
    return InputError(
        f"{source} is not a file or a folder, and downloading its {name} from Hugging Face failed "
        f"({type(error).__name__}). Check the name{', the revision' if '@' in source else ''} and the connection, "
        "or download it and give its path."
    )
