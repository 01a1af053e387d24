"""Finding pretrained weights, from a local path or a Hugging Face name such as timm/resnet18.a1_in1k.

A name may end in `@REVISION`: a commit, a tag or a branch.
"""

import os
import re
from typing import Any

from jtrain.errors import InputError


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
    return model_file(source, "model.safetensors") if is_repo_id(source) else os.path.expanduser(source)


def model_file(source: str, name: str) -> str:
    """Return the path of one of a model's files, given the model's folder or its name."""
    if not is_repo_id(source):
        if not os.path.isfile(path := os.path.join(os.path.expanduser(source), name)):
            raise InputError(f"{source} is neither a name such as owner/model, nor a folder that holds {name}.")
        return path
    import huggingface_hub

    repo, _, revision = source.partition("@")
    pin: dict[str, Any] = {"revision": revision} if revision else {}
    try:
        return huggingface_hub.hf_hub_download(repo, name, **pin)
    except Exception as error:  # The client passes on the errors of its HTTP library.
        raise InputError(
            f"{source} is not a file or a folder, and downloading its {name} from Hugging Face failed "
            f"({type(error).__name__}). Check the name{', the revision' if revision else ''} and the connection, "
            "or download it and give its path."
        ) from error
