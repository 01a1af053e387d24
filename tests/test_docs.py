"""The manual and the docstrings, against the code."""

import ast
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jtrain
from docs import key_tables
from jtrain.config.loading import resolve_config
from jtrain.contract.registry import built_in_recipes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_key_tables_are_those_of_the_schema():
    written = {file.name: file.read_text("utf-8") for file in key_tables.FOLDER.iterdir()}
    assert written == key_tables.pages(), "Run `make docs`."


@pytest.mark.parametrize("recipe", built_in_recipes())
def test_every_key_has_a_meaning(recipe):
    assert [name for name, key in resolve_config({"recipe": recipe}).keys.items() if not key.meaning] == []


def test_every_key_that_the_manual_names_exists():
    keys = {name for recipe in built_in_recipes() for name in resolve_config({"recipe": recipe}).keys}
    named = {name for page in PAGES for name in re.findall(r"--config\.([a-z_.\d]+)=", page.read_text("utf-8"))}
    assert len(named) > 20 and named - {"optimizer.arguments.b1"} <= keys


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor and target.name != "api.md":  # Its headings are made when the site is built.
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], page.name


def test_troubleshooting_quotes_real_messages():
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.MULTILINE)
    nodes = (node for file in (ROOT / "jtrain").rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes())))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    assert len(quoted) > 10 and [words for words in quoted if words not in strings] == []


def test_the_manual_names_every_benchmark_command():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    commands = {file.stem for file in (ROOT / "benchmarks").glob("[!_]*.py")}
    assert set(re.findall(r"python -m benchmarks\.(\w+)", manual)) == commands


@pytest.mark.slow
def test_the_site_has_every_public_name_and_a_broken_link_fails_its_build(tmp_path):
    pytest.importorskip("mkdocs")
    for name in ("configs", "deploy", "docs", "examples", "jtrain"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("CHANGELOG.md", "CONTRIBUTING.md", "README.md", "mkdocs.yml"):
        shutil.copy(ROOT / name, tmp_path)
    build = [sys.executable, "-m", "mkdocs", "build"]
    subprocess.run(build, cwd=tmp_path, check=True)
    reference = (tmp_path / "site/docs/api/index.html").read_text("utf-8")
    packages = jtrain, jtrain.data, jtrain.nn, jtrain.schema
    names = [f"{package.__name__}.{name}" for package in packages for name in package.__all__]
    assert [name for name in names if f'id="{name}"' not in reference] == []

    with open(tmp_path / "docs/ocr.md", "a") as page:
        page.write("\n[A link](runs.md#no-such-heading)\n")
    failed = subprocess.run(build, cwd=tmp_path, capture_output=True, text=True)
    assert failed.returncode and "no-such-heading" in failed.stderr


@pytest.mark.parametrize("name", [name for name in jtrain.__all__ if inspect.isclass(getattr(jtrain, name))])
def test_every_public_method_has_a_docstring(name):
    exported = getattr(jtrain, name)
    methods = [key for key, x in vars(exported).items() if inspect.isfunction(x) and not key.startswith("_")]
    assert [key for key in methods if not inspect.getdoc(getattr(exported, key))] == []
