"""Tells a user what a file in no known format looks like, and which formats are read."""

import os
import re

from jtrain.errors import InputError

FORMATS = (
    "jtrain reads path<TAB>text and `path text` rows, CSV and TSV with a header, a folder of images with .gt.txt "
    "files, PAGE and ALTO XML, Hugging Face's image folders and Parquet files, docTR's labels.json, PaddleOCR's box "
    "labels, IAM's lines.txt, the JSON Lines of `jtrain predict`, LMDB and tfds:NAME:SPLIT."
)

_UNPACK, _TRANSCRIBE = (
    "Unpack it, and name its folder",
    "`jtrain predict --pages --format=pairs` makes lines to correct",
)
_BINARY = {
    rb"%PDF-": f"a PDF, which has no labels. {_TRANSCRIBE}",
    rb"\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*|GIF8[79]a": f"an image, which has no labels. {_TRANSCRIBE}",
    rb"PK\x03\x04.*(?:\[Content_Types\]|mimetype|xl/|docProps/)|\xd0\xcf\x11\xe0": "an office file. Save it as CSV",
    rb"PK\x03\x04|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|.{257}ustar(?:\0|  \0)": f"an archive. {_UNPACK}",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet",
    rb"\x89HDF": "an HDF5 file",
}
_TEXT = {
    rb".*\bocr_(?:page|line)\b": "hOCR. Convert it to ALTO or PAGE",
    rb"<(?i:!doctype html|html)": "a web page",
    rb"<": "XML",
    rb'\{.*"(?:annotations|categories|images)"\s*:': "COCO's JSON",
    rb'\{.*"polygons"\s*:': "docTR's labels for a detector, which have no text",
    rb'\[.*"(?:annotations|from_name)"\s*:': "an export from Label Studio",
    rb"[\[{]": "JSON",
    rb"(?:-?\d+,){8}": "ICDAR's rows of boxes",
    rb"\S+(?: \d+){5}\r?\n": "a box file of Tesseract's",
    rb"(?i:[^\n]*\.(?:png|jpe?g|tiff?))[,;|]": "a table with no header",
    rb"(?i:[^\n]*\.(?:png|jpe?g|tiff?))\r?\n": "a list of images with no texts. For .gt.txt files, name their folder",
    rb"[^\n]*[,;\t][^\n]*\n[^\n]*[,;\t]": "a table",
    rb"": "plain text, with no images. data.corpus renders lines from a text",
}


def refuse_binary(file: str) -> None:
    """Raise an `InputError` if a file is of a kind that cannot be a list of labels."""
    if kind := _describe(file, _BINARY):
        raise InputError(f"{file} looks like {kind}.\n{FORMATS}")


def unknown_format(file: str, cause: str) -> InputError:
    """Return the error for a text file that no reader takes. `cause` says what the nearest one found wrong."""
    return InputError(f"{cause}\nIt looks like {_describe(file, _TEXT)}.\n{FORMATS}")


def read_start(file: str) -> bytes:
    """Return a file's first bytes, without a byte-order mark or blank lines. The readers report a file that fails."""
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):  # Looking into a pipe would use up its start.
        return b""
    with open(file, "rb") as opened:
        return opened.read(4096).removeprefix(b"\xef\xbb\xbf").lstrip()


def _describe(file: str, kinds: dict[bytes, str]) -> str | None:
    start = read_start(file)
    return next((kind for pattern, kind in kinds.items() if re.match(pattern, start, re.DOTALL)), None)
