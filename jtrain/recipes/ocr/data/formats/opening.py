"""Finds which format a data set is in, and opens it. Readers are imported late, since some need OpenCV and lxml."""

import glob
import os
import re
from pathlib import Path

from jtrain.data.formats import records, text
from jtrain.data.formats.folders import find_files
from jtrain.data.image_loader import ImageLoader
from jtrain.errors import InputError, list_some
from jtrain.recipes.ocr.config import OcrDataConfig
from jtrain.recipes.ocr.data.dataset import LineDataset
from jtrain.recipes.ocr.data.formats import pairs, unknown
from jtrain.recipes.ocr.data.formats.annotations import read_annotations
from jtrain.recipes.ocr.data.formats.records import LMDB_FILE, LmdbRecords, RecordLines

_LISTINGS = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "labels.json", "label.txt", "lines.txt")
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev)(?![a-z])", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*["\[\]{])')  # A path may begin with a bracket too, but not with these.
_PADDLE_ROW = re.compile(r'[^\t]+\t\s*"?\[\s*\{.*\b(?:transcription|points)["\']')


def open_lines(path: str, data: OcrDataConfig, loader: ImageLoader) -> LineDataset:
    if path.startswith(records.PREFIX):
        return RecordLines(records.TfdsSplit(path, data.root), path, loader)
    if not os.path.exists(path) and path.endswith(".parquet") and (shards := _match_pattern(path)):
        return _open_parquet(path, shards, data, loader)
    if "," in path and "://" not in path and not os.path.exists(path):
        raise InputError(f"""{path} does not exist. data.train takes several sources as a list: "['a.txt', 'b/']".""")
    folder = os.path.dirname(path) if os.path.basename(path) == LMDB_FILE else path
    if os.path.isfile(os.path.join(folder, LMDB_FILE)):
        return RecordLines(LmdbRecords(folder), folder, loader)
    return _open_folder(path, data, loader) if os.path.isdir(path) else _open_file(path, data, loader)


def _match_pattern(pattern: str) -> list[str]:
    """Return the files that fit a pattern. Its folders that exist are taken as written, like `[2024] scans`."""
    folder = next(parent for parent in Path(pattern).parents if os.path.isdir(parent))
    matches = glob.glob(os.fspath(Path(pattern).relative_to(folder)), root_dir=folder)
    return sorted(os.path.join(folder, match) for match in matches)


def _open_folder(folder: str, data: OcrDataConfig, loader: ImageLoader) -> LineDataset:
    files = list[str]()
    for file in find_files(folder, (pairs.SUFFIX, ".xml", ".parquet", *_LISTINGS)):
        if file.lower().endswith(pairs.SUFFIX) or os.path.isdir(file):  # That reader reports a folder that is locked.
            return pairs.PairedLines(folder, loader)
        files.append(file)
    if len(listings := [file for file in files if os.path.basename(file).lower() in _LISTINGS]) > 1:
        raise InputError(f"{folder} has several lists of labels: {list_some(listings)}. Name one of them.")
    if listings:
        return _open_file(listings[0], data, loader)
    if shards := [file for file in files if file.lower().endswith(".parquet")]:
        if len(splits := {x for file in shards for x in _SPLIT.findall(os.path.relpath(file, folder))[:1]}) > 1:
            raise InputError(
                f"{folder} has Parquet files of the splits {' and '.join(sorted(splits))}. "
                f"Name those of one, as in '{os.path.dirname(shards[0])}/train*.parquet'."
            )
        return _open_parquet(folder, shards, data, loader)
    if pages := [file for file in files if file.lower().endswith(".xml")]:
        return _open_xml(folder, pages, data, loader)
    raise InputError(
        f"{folder} is a folder with no {pairs.SUFFIX} file in it, and no other labels that jtrain knows. "
        f"Put each image's text in NAME{pairs.SUFFIX} beside it, or name an annotation file instead.\n{unknown.FORMATS}"
    )


def _open_file(file: str, data: OcrDataConfig, loader: ImageLoader) -> LineDataset:
    start = unknown.read_start(file)
    if file.lower().endswith(".parquet") or start.startswith(b"PAR1\x15"):
        return _open_parquet(file, [file], data, loader)
    if re.match(rb"<(\?xml|(\w+:)?(PcGts|alto)\b)", start) or (
        file.lower().endswith(".xml") and b"\t" not in start[:80]
    ):
        return _open_xml(file, [file], data, loader)
    unknown.refuse_binary(file)
    lines = text.read_lines(file)
    is_named_json = file.lower().endswith((".json", ".jsonl")) and b"\t" not in start.partition(b"\n")[0]
    if is_named_json or _JSON_START.match("".join(lines[:20])):
        from jtrain.recipes.ocr.data.formats.json_labels import read_json_labels

        return read_json_labels(file, lines, data, loader)
    if any(map(_PADDLE_ROW.match, lines[:1000])):
        from jtrain.recipes.ocr.data.formats.json_labels import read_paddle_boxes

        return read_paddle_boxes(file, lines, data, loader)
    return read_annotations(file, lines, data, loader)


def _open_xml(origin: str, files: list[str], data: OcrDataConfig, loader: ImageLoader) -> LineDataset:
    from jtrain.recipes.ocr.data.formats.xml_pages import read_xml_pages

    return read_xml_pages(origin, files, data.root, loader)


def _open_parquet(origin: str, files: list[str], data: OcrDataConfig, loader: ImageLoader) -> LineDataset:
    from jtrain.recipes.ocr.data.formats.parquet import read_parquet

    return read_parquet(origin, files, data, loader)
