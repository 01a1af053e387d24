"""The CSG recipe's config keys."""

from typing import Annotated, ClassVar, Literal

from jtrain.errors import InputError
from jtrain.schema.core import Config, SplitConfig
from jtrain.schema.durations import Period
from jtrain.schema.keys import FIXED, IN_EVAL, OutputPath, Section
from jtrain.schema.types import Count, Fraction, Probability, between

MAX_TOKENS = 31
"""The most tokens in any program."""
LENGTHS = (3, 5, 7)
"""The tokens in the built-in programs."""


class CsgDataConfig(SplitConfig):
    """The grid, and how shapes from files are placed on it."""

    grid: Annotated[Literal[16, 32, 64], FIXED] = 64
    """The side of the voxel grid. 32 and 16 render every second or fourth voxel of the volume."""
    max_tokens: Annotated[int, between(1, MAX_TOKENS), FIXED] = 7
    """The most tokens in a program of a data set, or in one that self-training finds. The stop token is extra."""
    centre: bool = True
    """Move each shape from a file to the centre of the grid."""
    fill: bool = True
    """Fill the closed cavities of each shape from a file."""
    up: Literal["x", "y", "z"] | None = None
    """The axis that points up in the voxel files. By default, y for `.binvox` and z for the other formats."""
    demo_examples: Annotated[int, between(1, 10_000_000)] = 66_000
    """How many built-in programs to train on when `data.train` is not set, or shapes in self-training."""


class ModelConfig(Section):
    """The network and its sizes."""

    architecture: Literal["csgnet", "matcher"] = "csgnet"
    """The network: 3DCSGNet's, or a small one that weighs fixed features of how each primitive fits the shape."""
    channels: tuple[Count, ...] = (32, 64, 128, 256, 256)
    """The channels of each of CSGNet's convolution blocks. Each block halves the grid."""
    embedding: Count = 128
    """The width of the token embedding, and of the matcher's other two inputs to its GRU."""
    decoder_hidden: Count = 1500
    """The width of the GRU, and of the dense layer after it."""
    dropout: Fraction = 0.2
    """CSGNet's dropout rate. The matcher has no dropout."""
    geometric_init: bool = False
    """Initialise CSGNet's embedding and output layer so that primitives of like place and size have like weights."""


class SelfTrainingConfig(Section):
    """Training on shapes that have no programs, with the model's own best programs as labels."""

    round_steps: Period | None = None
    """A round of self-training begins at each multiple of this, and after early stopping. Setting it turns them on."""
    real_share: Probability = 0.0
    """How often a program is trained on with the real shape as its input, instead of its own rendering."""
    refine: Annotated[int, between(0, 100)] = 0
    """Passes of local search within the vocabulary, applied to a program before it becomes a label."""


class DecodeConfig(Section):
    """The search for a shape's program."""

    role = IN_EVAL

    beam: Annotated[int, between(1, 100)] = 10
    """The beam width. Of the beam's programs, the one with the highest IoU wins. 1 is greedy decoding."""
    max_length: Annotated[int, between(2, MAX_TOKENS + 1)] = 8
    """The most tokens to decode, including the stop token."""
    grammar: bool = True
    """Allow only tokens after which a valid program can still be finished within `decode.max_length`."""
    refine: Annotated[int, between(0, 100)] = 0
    """Passes of a local search that moves and resizes each primitive by 4, 2 and 1 voxels to raise the IoU."""


class PredictConfig(Section):
    """The files that `predict` writes."""

    role = IN_EVAL

    output: OutputPath = None
    """The folder for pictures and OpenSCAD files. By default, `predictions` in the run folder."""
    write: bool = True
    """Write a picture and an OpenSCAD file for each shape."""


class CsgConfig(Config):
    """The whole config of the CSG recipe."""

    defaults: ClassVar = {"checkpoint": {"metric": "iou"}}

    data: CsgDataConfig
    model: ModelConfig
    self_training: SelfTrainingConfig
    decode: DecodeConfig
    predict: PredictConfig

    @property
    def self_trains(self) -> bool:
        return self.self_training.round_steps is not None

    def check(self) -> None:
        max_blocks = self.data.grid.bit_length() - 1
        if self.model.architecture == "csgnet" and not 1 <= len(self.model.channels) <= max_blocks:
            raise InputError(f"Each of model.channels halves data.grid, so there must be 1 to {max_blocks}.")


SCHEMA = CsgConfig
