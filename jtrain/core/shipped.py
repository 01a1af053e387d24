"""Finding config files, and reading what they say of themselves. This needs no JAX."""

import ast
import os
from pathlib import Path


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds the configs inside the package; a checkout, beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.py"))}


def find_config(name: str | os.PathLike[str]) -> Path | None:
    return Path(name) if Path(name).is_file() else shipped_configs().get(os.fspath(name))


def describe_config(file: Path) -> str:
    """Return a Python config's docstring."""
    return (ast.get_docstring(ast.parse(file.read_bytes())) or "") if file.suffix == ".py" else ""
