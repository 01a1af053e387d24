"""The OCR recipe's config keys. The defaults describe the compact model."""

import math
from typing import Annotated, ClassVar, Literal

from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.ocr.data.alphabet import names_file, read_alphabet
from jtrain.schema.core import Config, ImageSplitConfig
from jtrain.schema.keys import (
    FIXED,
    IN_EVAL,
    ON_RESUME,
    TRAINING_PATH,
    FileName,
    OutputPath,
    Role,
    Section,
    TrainingPath,
)
from jtrain.schema.types import Count, Fraction, NonNegative, NonNegativeInt, Probability, Rule, between

PATCH = 2
"""The compact encoder folds PATCH x PATCH pixels into channels (space to depth) before its first convolution."""

GAP_FRAMES = 2
"""How far the compact encoder's widest convolution reaches. Lines in one row are this far apart."""

PPOCR_HEIGHT = 48

WeightedPath = tuple[str, Annotated[float, between(0.01, 100)]]
"""A source of training lines, and how often each of its lines is seen, relative to those of the others."""


class OcrDataConfig(ImageSplitConfig):
    """Where the lines come from, and how they are scaled."""

    train: Annotated[str | tuple[str | WeightedPath, ...] | None, TRAINING_PATH] = None  # type: ignore[assignment]
    """The training lines, or a list of sources, as in `['a.txt', ['b/', 3]]`. Without it, demo lines are used."""
    vocabulary: Annotated[FileName, FIXED] = None
    """The characters in order, or a file with one on each row. By default, those of `init_from` and of the data."""
    without_mask_id: bool = False
    """Set this to import VietOCR weights from before August 2020, which reserve three token ids instead of four."""
    quoted: bool | None = None
    """Whether quotes wrap cells, as a spreadsheet writes them, or are text. By default this is detected."""
    path_column: str | None = None
    """The table's column of image paths. By default it is found by its name."""
    text_column: str | None = None
    """The table's column of labels. By default it is found by its name."""
    keep_empty_labels: bool = False
    """Use images that have ink in them and an empty label, such as logos and rules. By default they are bad rows."""
    fonts: Annotated[tuple[str, ...], TRAINING_PATH] = ()
    """Font files, or folders of them, to render training lines in. With only `data.corpus` set, DejaVu is used."""
    corpus: TrainingPath = None
    """A text file to render training lines from. With only `data.fonts` set, the labels or the demo's text are used."""
    rendered_lines: Annotated[int, between(1, 10_000_000)] | None = None
    """How many lines to render. By default, as many as there are real training lines, or 20,000 if there are none."""
    rendered_length: Annotated[int, between(1, 200)] = 40
    """The most characters in a rendered line, not counting combining marks at its end."""
    degrade: bool = False
    """Make rendered lines look printed and then scanned or photographed. Without it they are clean."""
    random_text: Probability = 0.0
    """The share of rendered texts that are made up: prices, dates, codes and random strings among words."""
    real_share: Annotated[float, between(0, 0.99)] = 0.0
    """Among rendered lines, repeat the real ones until they are at least this share of all."""
    unlabelled: TrainingPath = None
    """A file or folder of lines with no labels. Those that `data.teacher` is sure of join the training lines."""
    unlabelled_pages: bool = False
    """`data.unlabelled` holds pages: images, PDFs, PAGE or ALTO. Without it, each image is one line."""
    teacher: Annotated[str | None, Role.WARM_START | ON_RESUME] = None
    """The OCR run that reads `data.unlabelled`. Resuming needs it too."""
    teacher_confidence: Probability = 0.5
    """The least `line_confidence` of a teacher's reading that is used. One with a warning never is."""
    demo_examples: Count = 40_000
    """The number of demo training lines. Validation has a tenth as many, at most 1,000."""
    right_to_left: Annotated[bool, FIXED] = False
    """Mirror every image, and learn labels in their stored order. Right-to-left text does better without it."""
    rotate_tall: Literal[0, 90, 270] = 0
    """Turn images over twice as tall as wide by so many degrees anticlockwise. 90 suits text that runs downwards."""
    normalise: Annotated[bool | None, FIXED] = None
    """Make each line dark on light, and crop its margins and their specks. By default, new compact models do."""
    trim: bool = False
    """Crop each image to its ink, in training and in prediction."""
    straighten: bool = False
    """Level each line that slopes or wanders, and then trim it."""
    height: Annotated[int, between(2, 512), FIXED] = 32
    """The height in pixels that every line is scaled to."""
    min_width: Count = 8
    """A line that is narrower at the model's height is stretched to this width."""
    max_width: Annotated[int, between(1, 16384)] = 4096
    """A line that is wider at the model's height is refused, unless `data.squeeze` is set."""
    width_step: Count = 1
    """Each line is stretched to a multiple of this width."""
    squeeze: bool = False
    """Squeeze a line that is too wide to `data.max_width`, with a warning, instead of refusing it."""
    stretch: Annotated[Annotated[float, between(1, 4)] | None, FIXED] = None
    """Widen all lines by this factor, to give CTC enough frames. By default it is inherited, or fitted to the data."""
    buckets: Annotated[int, between(1, 8)] = 5
    """The most widths that batches are padded to, each compiled once. Packed rows need only one."""

    @property
    def sources(self) -> list[tuple[str, float]]:
        """Each path in `data.train`, with its weight."""
        listed = [self.train] if isinstance(self.train, str) else self.train or ()
        return [(source, 1.0) if isinstance(source, str) else source for source in listed]

    @property
    def renders(self) -> bool:
        """Whether training lines are rendered."""
        return bool(self.fonts or self.corpus or self.degrade or self.random_text)

    def given_vocabulary(self) -> Vocabulary | None:
        """Return `data.vocabulary`, if it is set."""
        return None if self.vocabulary is None else read_alphabet(self.vocabulary)


class AugmentConfig(Section):
    """Random changes to the training images."""

    warp: Probability = 0.0
    """The share of lines that get a random slant, tilt and width, and sometimes a blur."""
    distort: Probability = 0.0
    """The share of lines whose slant, spacing, letter sizes and stroke weight are varied, as if by another writer."""
    fade: Probability = 0.0
    """The share of lines that get faded patches and streaks, noise, and sometimes a blur."""
    till: Probability = 0.0
    """The share of lines that look printed by a worn till: with blank columns, and often broken into grains."""
    margins: Probability | None = None
    """The share of lines that get wider margins, and often a speck. By default 0.2 if lines are normalised, else 0."""
    colour: Annotated[float, between(0, 0.5)] = 0.0
    """The largest random change in brightness, contrast, saturation and hue."""
    zoom: Annotated[float, between(1, 4)] = 1.0
    """The largest factor by which a line is enlarged or shrunk about its centre."""
    vietocr: bool = False
    """Apply VietOCR's set: inversion, colour jitter, motion blur, brightness, perspective and a stray stroke."""


class ModelConfig(Section):
    """The network and its sizes."""

    architecture: Literal["compact", "vietocr", "ppocr"] = "compact"
    """`compact` is a small network with CTC and an attention decoder. The others are VietOCR's and PP-OCRv6's."""
    pretrained: Annotated[FileName, ON_RESUME] = None
    """A Hugging Face name or a path: PP-OCRv6's weights and sizes for `ppocr`, or ImageNet's for VietOCR's VGG."""
    backbone: Literal["vgg", "resnet"] = "vgg"
    """The convolutional network. `resnet` needs the `vietocr` architecture."""
    head: Literal["transformer", "seq2seq"] = "transformer"
    """The sequence model. `seq2seq` is a GRU encoder and decoder, and needs the `vietocr` architecture."""
    needs_pretrained: Annotated[bool, ON_RESUME] = False
    """Refuse to start a run without `init_from`. A VietOCR config that asks for pretrained weights sets this."""
    channels: tuple[Count, ...] = (32, 64, 96)
    """The channels of each VGG stage."""
    depths: tuple[Count, ...] = (1, 1, 2)
    """The number of convolutions in each VGG stage."""
    pools: tuple[tuple[Count, Count], ...] = ((2, 2), (2, 1), (1, 1))
    """The height and width of the pooling window after each VGG stage."""
    features: Annotated[Count, Rule(lambda features: features % 2 == 0, "even")] = 128
    """The width of the sequence layers, and of the ResNet's last stages."""
    heads: Count = 4
    """The transformer's attention heads."""
    feedforward: Count = 256
    """The hidden width of the transformer's feed-forward layers."""
    encoder_layers: NonNegativeInt = 2
    """The encoder's layers along the line: 1-D convolutions in the compact model, else transformer layers."""
    decoder_layers: Count = 1
    """The transformer decoder's layers."""
    guided: bool = False
    """Centre the decoder's attention on the frame where CTC expects the next character."""
    encoder_hidden: Count = 256
    """The state size of the `seq2seq` encoder, in each direction."""
    decoder_hidden: Count = 256
    """The state size of the `seq2seq` decoder."""
    embedding: Count = 256
    """The size of the `seq2seq` decoder's token embeddings."""
    dropout: Fraction = 0.1
    """The dropout rate inside the sequence layers."""
    input_dropout: Fraction | None = None
    """The dropout rate on the inputs of the transformer or the GRUs. By default, `model.dropout`."""
    encoder_dropout: Fraction = 0.1
    """The dropout rate on the VGG's output."""

    @property
    def is_compact(self) -> bool:
        return self.architecture == "compact"

    @property
    def is_ppocr(self) -> bool:
        return self.architecture == "ppocr"

    @property
    def has_ctc_layer(self) -> bool:
        return self.is_compact or self.is_ppocr

    @property
    def image_channels(self) -> int:
        return 1 if self.is_compact else 3

    @property
    def input_dropout_rate(self) -> float:
        return self.dropout if self.input_dropout is None else self.input_dropout

    @property
    def stride_y(self) -> int:
        """The rows of pixels that one row of the encoder's last feature map needs."""
        if self.is_ppocr:
            return PPOCR_HEIGHT
        return 32 if self.backbone == "resnet" else self._vgg_stride(0)

    @property
    def stride_x(self) -> int:
        """The columns of pixels for each column of that map, which is one frame for CTC."""
        if self.is_ppocr:
            return 8
        return 4 if self.backbone == "resnet" else self._vgg_stride(1)

    def _vgg_stride(self, axis: int) -> int:
        return (PATCH if self.is_compact else 1) * math.prod(pool[axis] for pool in self.pools)


class LossConfig(Section):
    """The training loss."""

    ctc_weight: NonNegative = 1.0
    """The weight of the CTC loss. The attention decoder's loss has weight 1."""
    label_smoothing: Fraction = 0.0
    """Label smoothing in the attention decoder's loss."""
    input_noise: Fraction = 0.0
    """The share of the decoder's input characters that are masked in training."""


class DecodeConfig(Section):
    """How frames become text."""

    role = IN_EVAL

    method: Literal["ctc", "attention", "joint"] | None = None
    """By default, CTC. With a beam above 1, or no CTC head, the attention decoder. `joint` scores with both."""
    beam: Annotated[int, between(1, 64)] = 1
    """The beam width. 1 is greedy decoding, and `ctc` ignores it."""
    ctc_weight: Probability = 0.5
    """CTC's share of the score in `joint` decoding."""
    max_length: Annotated[int, between(1, 4096)] = 1024
    """The most tokens in a prediction, counting the end token."""


class PredictConfig(Section):
    """What `predict` is given, and what it writes."""

    role = IN_EVAL

    pages: bool = False
    """The inputs are pages: images, PDFs, PAGE or ALTO. Without it, each image is one line."""
    format: Literal["json", "text", "alto", "page", "hocr", "pairs"] = "json"
    """`alto`, `page` and `hocr` imply `predict.pages`. `pairs` writes each line's image and text, to be corrected."""
    output: OutputPath = None
    """The folder for `pairs`, `alto`, `page` and `hocr`. Without it, the XML is printed."""


class OcrConfig(Config):
    """The whole config of an OCR run."""

    defaults: ClassVar = {"checkpoint": {"metric": "cer"}}

    data: OcrDataConfig
    augment: AugmentConfig
    model: ModelConfig
    loss: LossConfig
    decode: DecodeConfig
    predict: PredictConfig

    @property
    def has_ctc(self) -> bool:
        """Whether the model has a CTC head that is trained."""
        return self.model.has_ctc_layer and self.loss.ctc_weight > 0

    @property
    def decoding_method(self) -> str:
        prefers_ctc = self.model.is_ppocr or (self.has_ctc and self.decode.beam == 1)
        return self.decode.method or ("ctc" if prefers_ctc else "attention")

    def check(self) -> None:
        model, data = self.model, self.data
        if not len(model.channels) == len(model.depths) == len(model.pools):
            raise InputError("model.channels, model.depths and model.pools need one entry for each stage.")
        if model.head == "transformer" and model.features % model.heads:
            raise InputError("model.features must be a multiple of model.heads.")
        if model.pretrained and not model.is_ppocr and (model.is_compact or model.backbone != "vgg"):
            raise InputError("model.pretrained is for PP-OCRv6 and VietOCR's VGG. Other models start from init_from.")
        if model.is_ppocr and data.height != PPOCR_HEIGHT:
            raise InputError(f"PP-OCRv6 needs data.height={PPOCR_HEIGHT}.")
        if model.is_ppocr and (self.decoding_method != "ctc" or model.guided or not self.has_ctc):
            raise InputError("PP-OCRv6 has only CTC. Leave decode.method, model.guided and loss.ctc_weight out.")
        if model.has_ctc_layer and (model.backbone, model.head) != ("vgg", "transformer"):
            raise InputError("model.backbone=resnet and model.head=seq2seq need model.architecture=vietocr.")
        if model.backbone == "resnet" and model.features < 16:
            raise InputError("The ResNet needs model.features of 16 or more.")
        if data.height < model.stride_y:
            raise InputError(f"data.height must be {model.stride_y} or more, since the model pools it by that.")
        if model.is_compact and data.height % model.stride_y:
            raise InputError(f"data.height must be a multiple of {model.stride_y}, since the model pools it by that.")
        if not model.stride_x <= data.min_width <= data.max_width:
            raise InputError(f"data.min_width must be from {model.stride_x} to data.max_width.")
        if self.decoding_method != "attention" and not self.has_ctc:
            raise InputError("This model has no trained CTC head. Use decode.method=attention.")
        if model.guided and not self.has_ctc:
            raise InputError("model.guided needs the compact model, with loss.ctc_weight above 0.")
        if not names_file(data.vocabulary or ""):  # A trained model has its characters, and needs no file.
            data.given_vocabulary()  # It raises if a character is repeated.


SCHEMA = OcrConfig
