"""Writes the pages in docs/keys/ from the config schema. Run it with `make docs`."""

from collections.abc import Mapping
from pathlib import Path

from jtrain.config.loading import resolve_config
from jtrain.contract.registry import built_in_recipes
from jtrain.schema.core import Config
from jtrain.schema.keys import Key, declared_keys
from jtrain.schema.types import describe_type

FOLDER = Path(__file__).with_name("keys")


def pages() -> dict[str, str]:
    """Return the text of each page, by its file's name."""
    core = declared_keys(Config)
    texts = {"core.md": _page("Keys of every config", "", core)}
    for recipe in built_in_recipes():
        keys = resolve_config({"recipe": recipe}).keys
        own = {name: key for name, key in keys.items() if name not in core or _row(name, key) != _row(name, core[name])}
        introduction = f"The [{recipe} recipe](../{recipe}.md) adds these to [the keys of every config](core.md). "
        texts[f"{recipe}.md"] = _page(f"Keys of the {recipe} recipe", introduction, own)
    return texts


def _page(title: str, introduction: str, keys: Mapping[str, Key]) -> str:
    lines = [
        "<!-- `make docs` writes this page from the config schema. -->",
        f"# {title}",
        "",
        f"{introduction}A shipped config may set other values than these defaults.",
        '"May change" says whether a key may differ from the run\'s on `resume`, or in `eval`, `predict` and `export`.',
        "",
        "| Key | Default | Meaning | Values | May change |",
        "|---|---|---|---|---|",
        *(_row(name, keys[name]) for name in sorted(keys, key=lambda name: name.rpartition(".")[0])),
    ]
    return "\n".join(lines) + "\n"


def _row(name: str, key: Key) -> str:
    default = repr(key.default).replace(",)", ")").replace("(", "[").replace(")", "]")
    changes = ", ".join(when for when, may in (("resume", key.on_resume), ("eval", key.in_eval)) if may)
    cells = f"`{name}`", f"`{default}`", key.meaning, describe_type(key.hint), changes
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, text in pages().items():
        (FOLDER / file).write_text(text, "utf-8")
