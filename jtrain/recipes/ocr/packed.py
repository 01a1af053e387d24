"""Lines in a TFDS data set, with the features `image`, `text` and, if it likes, `name`."""

import json
import os
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from jtrain.data import cache
from jtrain.data.image_scan import scan_images
from jtrain.data.records import Record, Split
from jtrain.errors import InputError
from jtrain.recipes.ocr.lines import Lines, clean_label


class PackedLines(Lines):
    def __init__(self, address: str, data_dir: str | None) -> None:
        self.origin = address
        self._split = Split(address, data_dir)
        key, stamp = f"packed lines 1: {address} in {data_dir}", self._split.stamp()
        scan = cache.read_scan(key)
        if scan is None or scan["stamp"].item() != stamp:
            scan = self._scan() | {"stamp": np.array(stamp)}
            cache.write_scan(key, scan)
        self.names, self.texts, errors = json.loads(scan["words"].tobytes())
        self.sizes, self.checksums, self.numbers = scan["sizes"], scan["checksums"], np.arange(1, len(self.texts) + 1)
        self.problems = [self.problem(row, f"{self.names[row]} {cause}") for row, cause in errors]

    def content(self, row: int) -> bytes:
        return self._split[row]["image"]

    def _scan(self) -> dict[str, np.ndarray]:
        names, texts = [], []

        def read(row: int) -> bytes:
            record = self._split[row]
            if not {"image", "text"} <= record.keys():
                raise InputError(
                    f"{self.origin} needs the features image and text; it has {', '.join(sorted(record))}."
                )
            try:
                texts.append(clean_label(record["text"].decode()))
            except UnicodeDecodeError:
                raise InputError(f"{self.origin}:{row + 1}: the text is not UTF-8.") from None
            names.append(record.get("name", b"the image").decode(errors="replace"))
            return record["image"]

        sizes, checksums, errors = scan_images(range(len(self._split)), len(self._split), read, self.origin)
        words = json.dumps([names, texts, list(errors.items())], ensure_ascii=False).encode()
        return {"sizes": sizes, "checksums": checksums, "words": np.frombuffer(words, np.uint8)}


def as_records(lines: Lines, rows: Int[np.ndarray, " n"]) -> Iterator[Record]:
    """Images keep their files' bytes, and so their checksums, which choose the lines that are set aside."""
    for row in rows.tolist():
        yield {"image": lines.content(row), "text": lines.texts[row], "name": os.path.basename(lines.names[row])}
