"""Lines in a store of records, TFDS or LMDB, with the features `image`, `text` and, if it likes, `name`."""

import json
import os
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from jtrain.data import cache
from jtrain.data.image_scan import Crop, scan_images
from jtrain.data.records import Record, Split
from jtrain.errors import InputError
from jtrain.recipes.ocr.lines import Lines, clean_label
from jtrain.recipes.ocr.lmdb_records import LmdbRecords


class PackedLines(Lines):
    def __init__(self, store: Split | LmdbRecords, origin: str, crop: Crop) -> None:
        self._store, self.origin, self.crop = store, origin, crop
        key, stamp = f"packed lines 1{crop.name}: {origin}", store.stamp()
        scan = cache.read_scan(key)
        if scan is None or scan["stamp"].item() != stamp:
            scan = self._scan() | {"stamp": np.array(stamp)}
            cache.write_scan(key, scan)
        self.names, self.texts, errors = json.loads(scan["words"].tobytes())
        self.sizes, self.checksums, self.numbers = scan["sizes"], scan["checksums"], np.arange(1, len(self.texts) + 1)
        self.problems = [self.problem(row, f"{self.names[row]} {cause}") for row, cause in errors]

    def content(self, row: int) -> bytes:
        return self._store[row]["image"]

    def _scan(self) -> dict[str, np.ndarray]:
        names, texts, undecodable = [], [], {}

        def read(row: int) -> bytes:
            record = self._store[row]
            if not all(isinstance(record.get(name), bytes) for name in ("image", "text")):
                raise InputError(
                    f"{self.origin} needs the features image and text; it has {', '.join(sorted(record))}."
                )
            try:
                texts.append(clean_label(record["text"].decode()))
            except UnicodeDecodeError:
                texts.append("")
                undecodable[row] = "has a label that is not UTF-8"
            names.append(record.get("name", b"the image").decode(errors="replace"))
            return record["image"]

        sizes, checksums, errors = scan_images(range(len(self._store)), len(self._store), read, self.origin, self.crop)
        words = json.dumps([names, texts, list((undecodable | errors).items())], ensure_ascii=False).encode()
        return {"sizes": sizes, "checksums": checksums, "words": np.frombuffer(words, np.uint8)}


def as_records(lines: Lines, rows: Int[np.ndarray, " n"]) -> Iterator[Record]:
    """Images keep their files' bytes, and so their checksums, which choose the lines that are set aside."""
    for row in rows.tolist():
        yield {"image": lines.content(row), "text": lines.texts[row], "name": os.path.basename(lines.names[row])}
