"""A hook for MkDocs, which lays the site out as the repository is. A relative link then works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**/*.md", "docs/*.png", "docs/*.css")
_LINKED_SOURCES = ("configs/*.py", "deploy/*", "examples/*.*", "examples/lines/*", "jtrain/recipes/mlp/recipe.py")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.config_file_path).parent
    from_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(root).as_posix() for pattern in _PAGES + _LINKED_SOURCES for path in root.glob(pattern)]
    own = [File(path, str(root), config.site_dir, config.use_directory_urls) for path in sorted(paths)]
    return Files([*own, *from_theme])
