"""Sentences as token ids: whole words for the GRU, and word pieces for BERT."""

import abc
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

from jtrain.data import hub, text
from jtrain.data.vocabulary import END, UNKNOWN, Vocabulary
from jtrain.errors import InputError
from jtrain.nn import bert

_MOST_CHARACTERS = 10_000
_ORIGINAL_RESERVED = ["<pad>", "<sos>", "<eos>"]

# Words break where NLTK's do, so that Text2Scene's vocabulary fits. Other marks, such as hyphens, are only removed.
_BREAK = re.compile(r"""[\s;!?()\[\]{}<>"“”«»@#$%&*—]|[,:](?!\d)|\.\.+|--|(?=n['’]t\b|['’](?:s|m|d|ll|re|ve)\b)""")


class Sentence(NamedTuple):
    ids: list[int]
    tokens: list[str]
    unknown: list[str]
    is_cut: bool
    is_blank: bool
    """Whether none of its words is known."""


class Reader(abc.ABC):
    """Keeps a sentence's first tokens, so that with those that mark its ends there are at most `most`."""

    def __init__(self, most: int) -> None:
        self.most = most

    @abc.abstractmethod
    def __call__(self, sentence: str) -> Sentence: ...

    @abc.abstractmethod
    def spell(self, ids: Sequence[int]) -> list[str]: ...


class WordReader(Reader):
    """Drops the words that it does not know."""

    def __init__(self, vocabulary: Vocabulary, most: int) -> None:
        super().__init__(most)
        self._vocabulary = vocabulary

    def __call__(self, sentence: str) -> Sentence:
        words = split_words(sentence)
        known = [word for word, index in zip(words, self._vocabulary.encode(words), strict=True) if index != UNKNOWN]
        ids, unknown = [*self._vocabulary.encode(known[: self.most - 1]), END], self._vocabulary.missing_from(words)
        return Sentence(ids, self.spell(ids), unknown, len(known) >= self.most, not known)

    def spell(self, ids: Sequence[int]) -> list[str]:
        return self._vocabulary.spell(ids, ("[pad]", "[start]", "[end]", "[unknown]"))


class PieceReader(Reader):
    def __init__(self, description: Mapping[str, Any], most: int) -> None:
        super().__init__(most)
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description)).compile()
        self._unknown = description["model"].get("unk_token")

    def __call__(self, sentence: str) -> Sentence:
        # A [SEP] that the user has typed is text.
        ids = self._tokenizer.encode(sentence, encode_special_tokens=True, padding=None, truncation=None).ids
        kept = [*ids[:-1][: self.most - 1], ids[-1]]
        tokens = self.spell(kept)
        unknown = [word for word in sentence.split() if self._unknown in tokens and self._is_unknown(word)]
        return Sentence(kept, tokens, sorted(set(unknown)), kept != ids, set(tokens[1:-1]) <= {self._unknown})

    def spell(self, ids: Sequence[int]) -> list[str]:
        return self._tokenizer.decode_tokens(ids)

    def _is_unknown(self, word: str) -> bool:
        return self._unknown in self._tokenizer.tokenize(word, padding=None, truncation=None)


def sentence_fault(sentence: Any) -> str | None:
    if not isinstance(sentence, str):
        return "is not text"
    if len(sentence) > _MOST_CHARACTERS:
        return f"is longer than {_MOST_CHARACTERS:,} characters"
    if re.search("[\ud800-\udfff]", sentence):
        return "is not valid Unicode"
    return None if any(map(str.isalnum, sentence)) else "has no words"


def split_words(sentence: str) -> list[str]:
    pieces = _BREAK.split(text.normalise(sentence).lower())
    return [*filter(None, (piece if piece.isalnum() else "".join(filter(_spells, piece)) for piece in pieces))]


def read_vocabulary(file: str) -> Sequence[str]:
    """Read Text2Scene's layout_lang_vocab.json."""
    content = text.read_json(file)
    words = content.get("index2word") if isinstance(content, dict) else None
    if not (isinstance(words, list) and words[:3] == _ORIGINAL_RESERVED and all(isinstance(x, str) for x in words)):
        raise InputError(f"{file} is not Text2Scene's vocabulary, whose index2word begins with <pad>, <sos> and <eos>.")
    return words[len(_ORIGINAL_RESERVED) :]


def describe_bert(source: str) -> dict[str, Any]:
    """Return the assets of a model from Hugging Face, with which a run no longer needs its files."""
    settings = text.read_json(hub.model_file(source, "config.json"))
    expected = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}
    if not isinstance(settings, dict):
        raise InputError(f"The config.json of {source} is not a JSON object.")
    for key, value in expected.items():
        if settings.get(key, value) != value:
            raise InputError(f"{source} is not a plain BERT: its {key} is {settings[key]!r}, not {value!r}.")
    if missing := [size for size in bert.SIZES if type(settings.get(size)) is not int]:
        raise InputError(f"The config.json of {source} does not give {missing[0]} as a whole number.")
    description = text.read_json(file := hub.model_file(source, "tokenizer.json"))
    try:
        PieceReader(description, 3)
    except Exception as error:  # The library raises no narrower class.
        raise InputError(f"{file} is not a tokenizer: {error}") from None
    sizes = {size: settings[size] for size in bert.SIZES}
    return {"bert": sizes | {"layer_norm_eps": settings.get("layer_norm_eps", 1e-12)}, "tokenizer": description}


def _spells(character: str) -> bool:
    """Letters, digits, and the marks that scripts such as Devanagari put on letters."""
    return unicodedata.category(character)[0] in "LNM"
