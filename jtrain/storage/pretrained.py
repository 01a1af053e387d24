"""The models that come with jtrain. Each is an export, whose name may be given wherever a run is read."""

import os
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "pretrained"


def names() -> list[str]:
    return sorted(file.parent.name for file in FOLDER.glob("*/config.json"))


def is_named(name: object) -> bool:
    """Tell whether this is a pretrained model's name. A user's own run of that name comes first."""
    return isinstance(name, str) and name in names() and not os.path.exists(os.path.join(name, "config.json"))
