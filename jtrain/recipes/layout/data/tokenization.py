"""Turns sentences into token ids: whole words for the GRU encoder, and word pieces for BERT."""

import dataclasses
import json
import re
import unicodedata
from typing import Any, NamedTuple

import tokenizers

from jtrain.data.formats import hub, text
from jtrain.data.vocabulary import END, UNKNOWN, Vocabulary
from jtrain.errors import BadInputError, InputError
from jtrain.nn.layers import bert

_MAX_CHARACTERS = 10_000
_ORIGINAL_RESERVED = ["<pad>", "<sos>", "<eos>"]

# Words are split where NLTK splits them, so that Text2Scene's vocabulary fits. Other punctuation, such as a hyphen,
# is removed without splitting the word.
_WORD_BOUNDARY = re.compile(
    r"""[\s;!?()\[\]{}<>"“”«»@#$%&*—]|[,:](?!\d)|\.\.+|--|(?=n['’]t\b|['’](?:s|m|d|ll|re|ve)\b)"""
)


class Tokenized(NamedTuple):
    """A tokenized sentence. `ids` and `tokens` include the markers at its ends."""

    ids: list[int]
    tokens: list[str]
    unknown_words: list[str]
    is_truncated: bool
    is_all_unknown: bool


@dataclasses.dataclass
class WordTokenizer:
    """The GRU's tokenizer. It drops unknown words, and truncates to `max_tokens`, which includes the end marker."""

    vocabulary: Vocabulary
    max_tokens: int

    def __call__(self, sentence: str) -> Tokenized:
        words = split_words(sentence)
        known = [index for index in self.vocabulary.encode(words) if index != UNKNOWN]
        ids, unknown = [*known[: self.max_tokens - 1], END], self.vocabulary.missing_from(words)
        return Tokenized(ids, self.to_tokens(ids), unknown, len(known) >= self.max_tokens, not known)

    def to_tokens(self, ids: list[int]) -> list[str]:
        return self.vocabulary.to_tokens(ids, ("[pad]", "[start]", "[end]", "[unknown]"))


class WordPieceTokenizer:
    """BERT's tokenizer, built from the content of a tokenizer.json. `max_tokens` includes [CLS] and [SEP]."""

    def __init__(self, description: dict[str, Any], max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description)).compile()
        self._unknown = description["model"].get("unk_token")

    def __call__(self, sentence: str) -> Tokenized:
        # If the user types "[SEP]", it is tokenized as ordinary text.
        ids = self._tokenizer.encode(sentence, encode_special_tokens=True, padding=None, truncation=None).ids
        kept = [*ids[:-1][: self.max_tokens - 1], ids[-1]]
        tokens = self.to_tokens(kept)
        words = sentence.split() if self._unknown in tokens else []
        unknown = {x for x in words if self._unknown in self._tokenizer.tokenize(x, padding=None, truncation=None)}
        return Tokenized(kept, tokens, sorted(unknown), kept != ids, set(tokens[1:-1]) <= {self._unknown})

    def to_tokens(self, ids: list[int]) -> list[str]:
        return self._tokenizer.decode_tokens(ids)


Tokenizer = WordTokenizer | WordPieceTokenizer


def check_sentence(sentence: Any, subject: str) -> str:
    """Return a sentence that can be tokenized, or raise a `BadInputError` whose message begins with `subject`."""
    if not isinstance(sentence, str):
        raise BadInputError(f"{subject} is not text")
    if len(sentence) > _MAX_CHARACTERS:
        raise BadInputError(f"{subject} is longer than {_MAX_CHARACTERS:,} characters")
    if re.search("[\ud800-\udfff]", sentence):
        raise BadInputError(f"{subject} is not valid Unicode")
    if not any(map(str.isalnum, sentence)):
        raise BadInputError(f"{subject} has no words")
    return sentence


def split_words(sentence: str) -> list[str]:
    """Split a sentence into lower-case words without punctuation."""
    pieces = _WORD_BOUNDARY.split(text.normalise(sentence).lower())
    return [*filter(None, (piece if piece.isalnum() else "".join(filter(_is_in_word, piece)) for piece in pieces))]


def read_vocabulary(file: str) -> Vocabulary:
    """Read Text2Scene's layout_lang_vocab.json."""
    content = text.read_json(file)
    words = content.get("index2word") if isinstance(content, dict) else None
    if not (isinstance(words, list) and words[:3] == _ORIGINAL_RESERVED and all(isinstance(x, str) for x in words)):
        raise InputError(f"{file} is not Text2Scene's vocabulary, whose index2word begins with <pad>, <sos> and <eos>.")
    return Vocabulary(words[3:])


def read_bert_assets(source: str) -> dict[str, Any]:
    """Read a Hugging Face BERT's sizes and tokenizer. They become assets, so only a new run needs the files."""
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
        WordPieceTokenizer(description, 3)
    except Exception as error:  # The library raises no narrower class.
        raise InputError(f"{file} is not a tokenizer: {error}") from None
    sizes = {size: settings[size] for size in bert.SIZES}
    return {"bert": sizes | {"layer_norm_eps": settings.get("layer_norm_eps", 1e-12)}, "tokenizer": description}


def _is_in_word(character: str) -> bool:
    """Accept letters, digits, and the combining marks of scripts such as Devanagari."""
    return unicodedata.category(character)[0] in "LNM"
