"""Pretrained weights from Hugging Face, by a name such as timm/resnet18.a1_in1k."""

import os
import re

from jtrain.errors import InputError


def is_name(source: str | None) -> bool:
    """Tell `owner/model` from a path. If the first part exists here, it is a path, and a typo in it stays here."""
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", source or "")
    return bool(
        match and not os.path.exists(match[1]) and not match[0].endswith((".pth", ".pt", ".tar", ".safetensors"))
    )


def weights_file(source: str) -> str:
    """Return a path as it is. A name's weights are downloaded once, into Hugging Face's own cache."""
    return model_file(source, "model.safetensors") if is_name(source) else os.path.expanduser(source)


def model_file(source: str, name: str) -> str:
    """Return the path of one of a model's files, given the model's folder or its name."""
    if not is_name(source):
        if not os.path.isfile(path := os.path.join(os.path.expanduser(source), name)):
            raise InputError(f"{source} is neither a name such as owner/model, nor a folder that holds {name}.")
        return path
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(source, name)
    except Exception as error:  # The client passes on the errors of its HTTP library.
        raise InputError(
            f"{source} is not a file or a folder, and Hugging Face did not give its {name} "
            f"({type(error).__name__}). Check the name and the connection, or download it and give its path."
        ) from error
