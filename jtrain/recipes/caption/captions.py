"""Caption files: Clotho's and AudioCaps' tables, and the two JSON layouts of AudioCaption."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jtrain.data import tables, text
from jtrain.data.problems import Problem
from jtrain.errors import InputError
from jtrain.recipes.caption.words import Words, split_words

MOST_WORDS = 200
NAME_COLUMNS = ("filename", "file", "path", "filepath", "audio", "audioid", "key", "youtubeid")
_CAPTION_COLUMN = re.compile(r"caption\d*")
_CHINESE = re.compile("[\u4e00-\u9fff]{5}")


@dataclasses.dataclass
class Clip:
    name: str
    aliases: list[str]
    """The names that its sound may go by, in the order to try them."""
    file: str
    line: int
    captions: list[Words]

    def problem(self, cause: str) -> Problem:
        return Problem(self.file, self.line, cause)


class _Entry(NamedTuple):
    file: str
    line: int
    names: list[str]
    caption: str
    tokens: Words | None = None


def read_captions(file: str, language: str, quoted: bool | None) -> tuple[list[Clip], list[Problem]]:
    """Return the clips in the order of their first captions, and what was wrong with the rows left out."""
    problems: list[Problem] = []
    clips: dict[str, Clip] = {}
    for entry in _json_entries(file) if file.lower().endswith(".json") else _table_entries(file, quoted, problems):
        if language == "en" and _CHINESE.search(entry.caption):
            raise InputError(f"{file} has Chinese captions. Pass --config.data.language=zh.")
        name, words = text.normalise(entry.names[0]), entry.tokens or split_words(entry.caption, language)
        if not name:
            problems.append(Problem(entry.file, entry.line, "this caption names no clip"))
        elif not 0 < len(words) <= MOST_WORDS:
            cause = (
                f"a caption of {len(words):,} words; the limit is {MOST_WORDS}" if words else "a caption with no words"
            )
            problems.append(Problem(entry.file, entry.line, f"{name} has {cause}"))
        else:
            clip = clips.setdefault(name, Clip(name, [], entry.file, entry.line, []))
            clip.aliases += [alias for alias in entry.names if alias and alias not in clip.aliases]
            clip.captions.append(words)
    if not (clips or problems):
        raise InputError(f"{file} has no captions.")
    return list(clips.values()), problems


def _table_entries(file: str, quoted: bool | None, problems: list[Problem]) -> Iterator[_Entry]:
    lines = text.read_lines(file)
    header = tables.find_header(
        lines, lambda names: any(map(_CAPTION_COLUMN.fullmatch, names)) and not set(names).isdisjoint(NAME_COLUMNS)
    )
    if header is None:
        raise InputError(
            f"{file} needs a header with file_name and caption (or caption_1, caption_2, ...), or else AudioCaps' "
            "youtube_id and caption. A JSON file's name must end in .json."
        )
    name_column = next(name for name in NAME_COLUMNS if name in header.names)
    for row in tables.read_body(file, lines, header, quoted, problems):
        # Words are numbered in order of appearance, which moving a column must not change.
        cells = sorted(zip(header.names, row.cells, strict=False), key=lambda cell: (len(cell[0]), cell[0]))
        names = _audiocaps_names(dict(cells)) if name_column == "youtubeid" else [dict(cells)[name_column]]
        captions = [cell for name, cell in cells if cell and _CAPTION_COLUMN.fullmatch(name)]
        yield from (_Entry(file, row.number, names, caption) for caption in captions or [""])


def _audiocaps_names(row: dict[str, str]) -> list[str]:
    """AudioCaps comes without audio, and each downloader names the files in its own way."""
    video, start = row["youtubeid"], row.get("starttime", "").removesuffix(".0")
    stems = [f"{video}_{start}", video] if start and video else [video]
    return [*stems, *(f"Y{stem}" for stem in stems), row.get("audiocapid", "")]


def _json_entries(file: str) -> Iterator[_Entry]:
    content = text.read_json(file)
    try:
        if "audios" in content:
            records = [
                audio | caption for audio in content["audios"] for caption in audio["captions"] or [{"caption": ""}]
            ]
            keys = "audio_id", "raw_name"
        else:
            records = [{name: column[row] for name, column in content.items()} for row in content["caption"]]
            keys = "key", "filename"
        for record in records:
            names = [str(record[keys[0]]), str(record.get(keys[1]) or "")]
            yield _Entry(f"{file}, clip {names[0]}", 0, names, (record["caption"] or "").strip(), _tokens(record))
    except (KeyError, TypeError, AttributeError) as error:
        found = f"It lacks {error}" if isinstance(error, KeyError) else "It has another shape"
        raise InputError(
            f'{file} must hold {{"audios": [{{"audio_id": ..., "captions": [{{"caption": ...}}]}}]}}, or the columns '
            f"key and caption as pandas writes them. {found}."
        ) from None


def _tokens(record: dict[str, Any]) -> Words:
    tokens = record.get("tokens") or ""
    return tuple(text.normalise(tokens if isinstance(tokens, str) else " ".join(tokens)).split())
