"""Finding what `--config` names. This module does not import JAX, so that `jtrain list` is quick."""

import ast
import os
from pathlib import Path


def shipped_configs() -> dict[str, Path]:
    """Return the files of the configs that come with jtrain, by name."""
    package = Path(__file__).parents[1]
    # A wheel has the configs inside the package, and a checkout has them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.py"))}


def find_config(name: str) -> Path | None:
    """Return the shipped config of this name or, if there is none, the file at this path."""
    # A config is run, so a downloaded file that is named `ocr` must not stand in for ours.
    if shipped := shipped_configs().get(name):
        return shipped
    return Path(name) if Path(name).is_file() else None


def find_run(name: str) -> str | None:
    """Return the folder, if `name` is a run or an export, or its config.json. A shipped config's name is neither."""
    if os.path.basename(name) == "config.json":
        return os.path.dirname(name) or "."
    is_folder = "://" in name or os.path.isdir(os.path.expanduser(name))
    return name if is_folder and name not in shipped_configs() else None


def describe_config(file: Path) -> str:
    """Return a Python config's docstring."""
    return (ast.get_docstring(ast.parse(file.read_bytes())) or "") if file.suffix == ".py" else ""
