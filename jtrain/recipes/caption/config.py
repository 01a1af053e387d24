"""The config keys of the captioning recipe."""

import math
from typing import Annotated, Any, ClassVar, Literal

from jtrain.errors import InputError
from jtrain.schema.core import Config, SplitConfig
from jtrain.schema.keys import FIXED, IN_EVAL, ON_RESUME, TRAINING_PATH, DataPath, FileName, OutputPath, Role, Section
from jtrain.schema.types import (
    Count,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    Probability,
    Rule,
    at_least,
    between,
)

_REWARD = Rule(lambda name: name in ("cider", "spider") or ":" in name, "cider, spider or package.module:function")
_Function = Annotated[str, Rule(lambda name: ":" in name, "package.module:function")]
_Paths = Annotated[str | tuple[str, ...] | None, TRAINING_PATH]

# AudioCaption's values for each network, which stand in for the keys of `model` that are not set.
_ORIGINAL: dict[str, dict[str, Any]] = {
    "crnn": {"channels": (32, 128, 128), "pools": ((2, 4), (2, 4), (1, 4)), "encoder_dropout": 0.3},
    "cnn10": {"channels": (64, 128, 256, 512), "pools": ((2, 2),) * 4, "encoder_dropout": 0.2},
    "gru": {"embedding": 256, "dropout": 0.3},
    "attention_gru": {"embedding": 512, "dropout": 0.5},
    "transformer": {"embedding": 256, "dropout": 0.5},
}


class CaptionDataConfig(SplitConfig):
    """`train`, `valid` and `test` name caption files. These keys say where the audio is, and how to read both."""

    train: _Paths = None  # type: ignore[assignment]
    """The training captions: one file, or a list of them. Without it, the recipe trains on its demo data."""
    audio: _Paths = None
    """A folder, or an .h5, .csv or .scp file: one, or one for each of `data.train`. By default, beside each."""
    valid_audio: DataPath = None
    """The audio for `data.valid`, if that is not in `data.audio`."""
    test_audio: DataPath = None
    """The audio for `data.test`, if that is not in `data.audio`."""
    quoted: bool | None = None
    """Whether quotes in a table of captions wrap cells or are text. By default, this is detected."""
    language: Annotated[Literal["en", "zh"], FIXED] = "en"
    """English is split into lower-case words, and Chinese into characters."""
    vocabulary: Annotated[FileName, FIXED] = None
    """A file with one word a line, in the order of their ids. By default, the words of the training captions."""
    min_count: Annotated[Count, FIXED] = 1
    """A word enters the vocabulary if the training file has it at least this many times."""
    standardise: Annotated[bool, FIXED] = True
    """Scale each mel band by its mean and standard deviation over the training clips."""
    max_seconds: Annotated[float, between(0.1, 3600)] = 120.0
    """A longer clip is refused."""
    buckets: Count = 3
    """How many padded lengths are compiled for training. Evaluation uses at most two."""
    cache_gb: Annotated[NonNegative, ON_RESUME] = 32.0
    """The most disk space, in GB, for the cache of log-mel features and scans, which all runs share. 0 turns it off."""
    demo_examples: Count = 3000
    """The number of training clips in the demo data."""

    def sets(self, name: str) -> list[tuple[str, str | None]]:
        """Return each caption file of `data.NAME`, with where the config says that its audio is."""
        files = _listed(getattr(self, name))
        places = _listed(None if name == "train" else getattr(self, f"{name}_audio")) or _listed(self.audio)
        if len(places) == 1:
            return [(file, places[0]) for file in files]
        if files and places and name == "train":
            return list(zip(files, places, strict=True))
        return [(file, None) for file in files]


def _listed(paths: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (paths,) if isinstance(paths, str) else paths or ()


class StartConfig(Section):
    """A warm start for one part of the network."""

    role = Role.WARM_START

    encoder: str | None = None
    """A run, an export, or AudioCaption's or PANNs' file of weights, to take the encoder from."""


class AudioConfig(Section):
    """How audio becomes log-mel features."""

    rate: Annotated[int, between(1000, 384_000)] = 44100
    """The sample rate in Hz that all audio is resampled to."""
    fft: Annotated[int, between(16, 65_536)] = 2048
    """The FFT size, in samples."""
    window: Annotated[int, at_least(2)] = 1764
    """The length of the Hann window, in samples."""
    hop: Count = 882
    """The samples from one frame to the next."""
    mels: Annotated[int, between(1, 1024)] = 64
    """The number of mel bands. Precomputed features must have this many too."""
    lowest: NonNegative = 0.0
    """The lower edge of the mel bands, in Hz."""
    highest: Positive = 8000.0
    """The upper edge of the mel bands, in Hz. It is at most half of `audio.rate`."""
    scale: Literal["slaney", "htk"] = "slaney"
    """The formula of the mel scale."""
    floor: Positive = 2.0**-52
    """Added to each band's energy before the logarithm."""


class AugmentConfig(Section):
    """SpecAugment."""

    share: Probability = 0.0
    """The share of training examples that SpecAugment is applied to."""
    masks: NonNegativeInt = 2
    """The number of time masks, and also of frequency masks."""
    frames: NonNegativeInt = 30
    """An upper bound on the width of a time mask, in frames."""
    mels: NonNegativeInt = 15
    """An upper bound on the width of a frequency mask, in mel bands."""


class ModelConfig(Section):
    """The network. The code reads `CaptionConfig.architecture`, which fills in the sizes that are not set."""

    encoder: Literal["crnn", "cnn10"] = "cnn10"
    """The audio encoder: convolutions with a bidirectional GRU, or CNN10."""
    channels: tuple[Count, ...] | None = None
    """The width of each stage of the encoder. By default, the original's."""
    pools: tuple[tuple[Count, Count], ...] | None = None
    """The [time, mel] pooling window of each stage. By default, the original's."""
    encoder_hidden: Count = 128
    """The size of each direction of the CRNN's GRU."""
    encoder_dropout: Fraction | None = None
    """The encoder's dropout rate. By default, 0.3 for `crnn` and 0.2 for `cnn10`."""
    decoder: Literal["gru", "attention_gru", "transformer"] = "attention_gru"
    """The word decoder. `gru` has no attention, and is given only the pooled audio."""
    embedding: Count | None = None
    """The size of the word embeddings, and the transformer's width. By default, 512 for `attention_gru`, else 256."""
    decoder_hidden: Count = 512
    """The state size of the GRU decoders."""
    decoder_layers: Count = 2
    """The number of transformer layers."""
    heads: Count = 4
    """The transformer's attention heads."""
    feedforward: Count = 2048
    """The width of the transformer's feed-forward layers."""
    dropout: Fraction | None = None
    """The dropout rate of the word embeddings and the transformer. By default, 0.3 for `gru`, else 0.5."""
    word_vectors: FileName = None
    """Pretrained word vectors: a .npy array, or a text file from word2vec, fastText or GloVe."""
    tune_word_vectors: bool = True
    """Train the pretrained word vectors. If false, they are frozen."""


class Architecture(ModelConfig):
    """The `model` keys, with the original's values in place of those that were not set."""

    channels: tuple[int, ...]
    pools: tuple[tuple[int, int], ...]
    encoder_dropout: float
    embedding: int
    dropout: float

    @property
    def stride(self) -> int:
        """The number of frames in one step of the encoder's output."""
        return math.prod(time for time, _ in self.pools)


class LossConfig(Section):
    """Cross-entropy training."""

    label_smoothing: Fraction = 0.0
    """The probability that is taken from the true word and spread over all other ids."""
    scheduled_sampling: Literal["linear", "exponential"] | None = None
    """How the probability of teacher forcing falls from 1 during the run. By default it stays at 1."""
    final_teacher_forcing: Probability | None = None
    """The final probability of teacher forcing. By default, 0.7 for `linear` and 0.01 for `exponential`."""


class ReinforceConfig(Section):
    """Self-critical sequence training."""

    reward: Annotated[str | None, _REWARD, Role.IMPORTED] = None
    """Train self-critically with this reward, instead of by cross-entropy. It needs `init_from`."""
    temperature: Positive = 1.0
    """The temperature at which captions are sampled."""


class DecodeConfig(Section):
    """How captions are generated."""

    role = IN_EVAL

    beam: Annotated[int, between(1, 100)] = 1
    """The beam width. 1 is greedy decoding. Beam scores are not normalised by length."""
    max_length: Annotated[int, between(1, 1000)] = 20
    """The most tokens in a generated caption, counting the end token."""


class MetricsConfig(Section):
    """Optional metrics."""

    role = IN_EVAL

    spice: bool = False
    """Also compute `spice` and `spider`, which need Java and the extra `spice`."""
    own: Annotated[_Function | tuple[_Function, ...] | None, Role.IMPORTED] = None
    """Functions of your own, which score the generated captions against the references. Higher must be better."""

    @property
    def functions(self) -> tuple[str, ...]:
        return _listed(self.own)


class PredictConfig(Section):
    """The flags of `jtrain predict`."""

    role = IN_EVAL

    submission: OutputPath = None
    """Also write the captions to this CSV file, in DCASE's submission format."""


class CaptionConfig(Config):
    """All keys of the captioning recipe."""

    defaults: ClassVar = {"checkpoint": {"metric": "cider"}}

    data: CaptionDataConfig
    start: StartConfig
    audio: AudioConfig
    augment: AugmentConfig
    model: ModelConfig
    loss: LossConfig
    reinforce: ReinforceConfig
    decode: DecodeConfig
    metrics: MetricsConfig
    predict: PredictConfig

    @property
    def architecture(self) -> Architecture:
        given = {key: value for key, value in vars(self.model).items() if value is not None}
        return Architecture(**_ORIGINAL[self.model.encoder] | _ORIGINAL[self.model.decoder] | given)

    def check(self) -> None:
        data, audio, model = self.data, self.audio, self.architecture
        if audio.window > audio.fft:
            raise InputError("audio.window is longer than audio.fft. Lower it.")
        if not audio.lowest < audio.highest <= audio.rate / 2:
            raise InputError("audio.highest must be above audio.lowest, and at most half of audio.rate.")
        if not model.channels or len(model.channels) != len(model.pools):
            raise InputError("model.channels and model.pools must have one entry for each stage.")
        if audio.mels < math.prod(mels for _, mels in model.pools):
            raise InputError(f"model.pools leaves nothing of {audio.mels} mel bands. Pool less, or raise audio.mels.")
        if model.decoder == "transformer" and (model.embedding % model.heads or model.embedding % 2):
            raise InputError("The transformer's width, model.embedding, must be even and a multiple of model.heads.")
        if data.audio and not (data.train or data.valid or data.test):
            raise InputError("data.audio is set, but there are no captions. Name their file in data.train.")
        if data.train and len(_listed(data.audio)) not in (0, 1, len(_listed(data.train))):
            raise InputError("data.audio must name one place, or one for each file of data.train.")
        if len(set(_listed(data.train))) < len(_listed(data.train)):
            raise InputError("data.train lists a file twice.")
        for name in ("valid", "test"):
            if getattr(data, f"{name}_audio") and not getattr(data, name):
                raise InputError(f"data.{name}_audio is set, but there are no captions. Name them in data.{name}.")
        if {"spice", "spider"} & set(self.watched_metrics.values()) and not self.metrics.spice:
            raise InputError("spice and spider are computed only with --config.metrics.spice=True.")
        if data.language == "zh" and (self.metrics.spice or self.reinforce.reward == "spider"):
            raise InputError("SPICE parses only English. Use cider for Chinese captions.")


SCHEMA = CaptionConfig
