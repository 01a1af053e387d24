"""The layout recipe's config keys. The defaults of `model` are Text2Scene's sizes."""

from typing import Annotated, ClassVar, Literal

from jtrain.errors import InputError
from jtrain.schema.core import Config, SplitConfig
from jtrain.schema.keys import FIXED, IN_EVAL, DataPath, FileName, OutputPath, Section, TrainingPath
from jtrain.schema.types import Count, Fraction, NonNegative, Probability, Seed, at_least, between

INSTANCES_KEYS = {"train": "instances", "valid": "valid_instances", "test": "test_instances"}
"""For each key of `data` that names a captions file, the key that names its instances file."""


class LayoutDataConfig(SplitConfig):
    """Which COCO files are read, and how scenes and captions become examples."""

    instances: TrainingPath = None
    """The COCO instances file of `data.train`. By default, it is looked for beside the captions file."""
    valid_instances: DataPath = None
    """The COCO instances file of `data.valid`. By default, it is looked for beside the captions file."""
    test_instances: DataPath = None
    """The COCO instances file of `data.test`. By default, it is looked for beside the captions file."""
    min_area: Fraction = 0.01
    """Boxes that cover at most this share of the unit square are left out."""
    max_objects: Annotated[int, between(1, 100)] = 9
    """The loss covers at most this many objects of a scene. The scene-graph scores use all of them."""
    max_tokens: Annotated[int, between(3, 512)] = 25
    """Sentences are truncated to this many tokens, including the markers at their ends."""
    vocabulary: Annotated[FileName, FIXED] = None
    """Text2Scene's `layout_lang_vocab.json`, which the GRU encoder then uses instead of the captions' words."""
    min_count: Annotated[Count, FIXED] = 1
    """The GRU encoder drops words that occur fewer times than this in the training captions."""
    buckets: Count = 3
    """Batches are padded to at most this many different numbers of objects. Each is compiled once."""
    demo_examples: Annotated[int, between(1, 1_000_000)] = 40_000
    """The number of training scenes in the demo data."""


class ModelConfig(Section):
    """The text encoder, the canvas encoder and the decoders."""

    bert: FileName = None
    """A BERT's Hugging Face name or folder. Without it, the text encoder is a GRU."""
    bert_dropout: Fraction = 0.1
    """The dropout rate in BERT."""
    embedding: Count = 300
    """The width of the GRU encoder's word embedding, unless `model.word_vectors` sets it."""
    encoder_hidden: Count = 256
    """The width of the GRU encoder in each direction."""
    word_vectors: FileName = None
    """A GloVe, word2vec or fastText text file that initialises the GRU encoder's word embedding."""
    canvas: Annotated[int, between(8, 256)] = 64
    """The side in pixels of the canvas on which the objects so far are drawn."""
    channels: tuple[Count, Count] = (128, 256)
    """The channels of the canvas encoder's two residual blocks."""
    decoder_hidden: Annotated[int, at_least(2)] = 512
    """The width of the ConvGRU and the decoders."""
    grid: Annotated[int, between(2, 128)] = 28
    """The number of cells along each side of the grid on which objects are placed."""
    head: Literal["grid", "box"] = "grid"
    """`grid` classifies a box's cell, scale and aspect ratio. `box` regresses its four coordinates."""
    additions: bool = False
    """Add what a small model needs and Text2Scene lacks: position embeddings, class counts and scaled attention."""
    inventory: Annotated[int, between(0, 100)] = 0
    """Predict up to so many objects of each class from the sentence alone, and place the likeliest first."""


class LossConfig(Section):
    """The weights of the loss terms, and teacher forcing."""

    class_weight: NonNegative = 8.0
    """The weight of the cross-entropy of an object's class."""
    inventory_weight: NonNegative = 1.0
    """The weight of the inventory's cross-entropy, which is summed over the classes and counts."""
    position_weight: NonNegative = 2.0
    """The weight of the cell's cross-entropy or, with the box head, of the squared errors of x and y."""
    scale_weight: NonNegative = 1.0
    """The weight of the scale's cross-entropy or, with the box head, of the squared errors of width and height."""
    ratio_weight: NonNegative = 1.0
    """The weight of the aspect ratio's cross-entropy. The box head does not use it."""
    attention_weight: NonNegative = 0.0
    """The weight of a loss that spreads the attention of all steps evenly over the tokens."""
    end_weight: NonNegative = 0.0
    """The weight of a loss that makes the last step attend to the sentence's last token."""
    teacher_forcing: bool = True
    """In training, each step sees the true objects so far. If off, it sees the model's own greedy predictions."""


class DecodeConfig(Section):
    """How a layout is decoded."""

    role = IN_EVAL

    max_length: Annotated[int, between(1, 101)] = 10
    """The number of decoding steps. Each adds one object or ends the layout."""
    threshold: Probability | None = None
    """End when no object is likelier than this. By default, 0.5 with an inventory, else when the end is likeliest."""
    temperature: NonNegative = 0.0
    """0 decodes greedily. Above 0, the class is sampled, and with the grid head so is the box."""
    seed: Seed = 0
    """The seed for sampling. A sample depends only on this and the sentence."""


class MetricsConfig(Section):
    """Further files that `jtrain eval` writes."""

    role = IN_EVAL

    scenes: OutputPath = None
    """A folder in which `eval` writes the predicted layouts, in the format of Text2Scene's top-1 scenes."""
    matches: OutputPath = None
    """A folder in which `eval` draws each prediction beside the true layout, with the matches in colour."""


class PredictConfig(Section):
    """The figures that `jtrain predict` draws."""

    role = IN_EVAL

    output: OutputPath = None
    """The folder for the figures. By default, `predictions` in the run's folder."""
    write: bool = True
    """Draw a figure for each sentence, with a frame for each step."""


class LayoutConfig(Config):
    """The whole config of the layout recipe."""

    defaults: ClassVar = {"checkpoint": {"metric": "unigram_f3"}}

    data: LayoutDataConfig
    model: ModelConfig
    loss: LossConfig
    decode: DecodeConfig
    metrics: MetricsConfig
    predict: PredictConfig

    def check(self) -> None:
        if self.model.bert and (self.model.word_vectors or self.data.vocabulary):
            raise InputError("model.word_vectors and data.vocabulary are for the GRU. Unset them, or unset model.bert.")
        for split, key in INSTANCES_KEYS.items():
            if getattr(self.data, key) and not getattr(self.data, split):
                raise InputError(f"data.{key} is set, but there are no captions. Name their file in data.{split}.")


SCHEMA = LayoutConfig
