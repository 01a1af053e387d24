"""The config keys of the image classifier."""

from typing import Annotated, ClassVar, Literal

from jtrain.errors import InputError
from jtrain.nn.backbone_sizes import BACKBONES
from jtrain.schema.core import Config, ImageSplitConfig
from jtrain.schema.keys import FIXED, IN_EVAL, ON_RESUME, DataPath, FileName, OutputPath, Role, Section
from jtrain.schema.types import Count, Fraction, NonNegative, Positive, Probability, Rule, at_least, between

DENSE_METRICS = ("auroc_dense", "auprc_dense", "pearson", "spearman")
IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_DEVIATION = 0.229, 0.224, 0.225

_Names = Annotated[tuple[str, ...], Rule(lambda x: len(set(x)) == len(x), """all different, as in "['cat', 'dog']\"""")]
_Filter = Annotated[str | None, Rule(lambda text: "=" in text, "COLUMN=VALUE, with commas between several values")]
_PER_CHANNEL = Rule(lambda values: len(values) in (1, 3) and max(values) <= 1, "one or three of them, at most 1")
_BACKBONE = Rule(
    lambda name: name == "auto" or name in BACKBONES or is_imported(name),
    "auto, package.module:Class, or timm's name of a ResNet, DenseNet, ViT or ConvNeXt, such as convnext_tiny",
)


def is_imported(backbone: str) -> bool:
    """Tell the import path of a user's module from a built-in backbone's name."""
    return ":" in backbone


class ClassifyDataConfig(ImageSplitConfig):
    """Which rows and labels are read, and the size and normalisation of the images."""

    tasks: Annotated[_Names, FIXED] = ()
    """The label columns or the classes to learn. By default, all that the training data has."""
    blank: Annotated[Literal["negative", "missing"] | None, ON_RESUME] = None
    """What a blank cell in a column of findings means. By default it is a bad row."""
    separator: Literal["|", ";", ",", "space", "none"] | None = None
    """What parts several findings in a cell of the column `Label`. By default this is detected."""
    votes: Annotated[str | None, FIXED] = None
    """A CSV column of raters' votes, with one digit for each rater, such as `01101`."""
    restore_zeros: bool | None = None
    """Whether to restore leading zeros that a spreadsheet dropped from votes. It must be set if any seem lost."""
    dense: DataPath = None
    """A second validation set with many votes for each image, on which the dense metrics are computed."""
    train_where: _Filter = None
    """Keep only some rows of the training CSV, as in `Frontal/Lateral=Frontal` or `model=began,progan`."""
    valid_where: _Filter = None
    """Keep only some rows of the CSVs `data.valid` and `data.dense`, as in `Split=valid`."""
    test_where: Annotated[_Filter, ON_RESUME] = None
    """Keep only some rows of the test CSV, as in `Split=test`."""
    demo_examples: Count = 4000
    """The number of demo training images. Validation has a quarter as many, at most 500."""
    bit_depth: Annotated[int, Rule(lambda bits: bits == 0 or 8 <= bits <= 16, "0, or from 8 to 16")] | None = None
    """How many bits the 16-bit images use. By default this is measured on the training data. With 0, on each image."""
    size: Annotated[int, between(32, 4096)] = 64
    """The length in pixels that each image's short side is scaled to."""
    crop: Annotated[int | None, at_least(32)] = None
    """The side of the square crop, which is random in training and otherwise centred. By default, `data.size`."""
    mean: Annotated[tuple[Probability, ...], _PER_CHANNEL, FIXED] = IMAGENET_MEAN
    """The mean that is subtracted from pixels in the range 0 to 1. Pretrained weights' own replaces this default."""
    deviation: Annotated[tuple[Positive, ...], _PER_CHANNEL, FIXED] = IMAGENET_DEVIATION
    """The standard deviation that pixels are then divided by. Pretrained weights' own replaces this default."""

    @property
    def has_dense_set(self) -> bool:
        """Whether there is a second validation set. The demo data has one when there are votes."""
        return bool(self.dense or (self.votes and not self.train and not self.valid))


class AugmentConfig(Section):
    """Random changes to training images."""

    flip: bool = False
    """Mirror half of the images from left to right."""
    rotation: Annotated[float, between(0, 180)] = 0.0
    """The largest rotation, in degrees."""
    zoom: Fraction = 0.0
    """The largest enlargement before cropping, as a share of `data.size`."""
    brightness: Fraction = 0.0
    """The largest change in brightness, as a share."""
    contrast: Fraction = 0.0
    """The largest change in contrast, as a share."""
    sharpness: Fraction = 0.0
    """The largest change in sharpness, as a share."""
    mixup: NonNegative = 0.0
    """Blend each image and its labels with a random other, by a share from Beta(mixup, mixup). 0 turns it off."""


class ModelConfig(Section):
    """The backbone, its starting weights, and which layers are trained."""

    backbone: Annotated[str, _BACKBONE, Role.IMPORTED] = "resnet18"
    """The network that computes the features. `auto` is the one that the starting weights describe."""
    width: Annotated[int, at_least(2)] = 64
    """A ResNet's or DenseNet's stem channels. All other layers scale with it, and pretrained weights need 64."""
    pretrained: FileName = None
    """A weight file, folder or Hugging Face name to start from, if `data.train` is set and `init_from` is not."""
    fine_tune: str = "all"
    """What is trained: `all`, or layers by their PyTorch names, as in `head` or `layer4,head`."""
    frozen_batch_norm: bool = False
    """Make BatchNorm use its running statistics in training too, and never update them."""
    drop_path: Fraction = 0.0
    """How often training skips the last residual branch of an image. The rate falls to 0 at the first branch."""


class LossConfig(Section):
    """How labels become training targets."""

    uncertain: Literal["ignore", "zeros", "ones", "three_class"] = "ignore"
    """How an uncertain label, -1, is trained: not at all, as 0, as 1, or as a third class."""
    label_smoothing: Fraction = 0.0
    """The share of each training label that is spread evenly over the classes, or over a finding's outcomes."""
    class_weights: Literal["balanced"] | tuple[Positive, ...] | None = None
    """In training, each class's weight or that of each finding's positives. `balanced` makes up for their rarity."""


class MetricsConfig(Section):
    """How the validation and test data are scored."""

    role = IN_EVAL

    tasks: _Names = ()
    """The tasks that the mean metrics average over. By default, all."""
    threshold: Annotated[Literal["f1", "youden"], FIXED] = "f1"
    """What each task's decision threshold is tuned to maximise: F1 or Youden's J."""
    resamples: Annotated[int, between(10, 100_000)] = 1000
    """The number of bootstrap resamples for the confidence interval of AUROC, on a set small enough to need them."""


class PredictConfig(Section):
    """What `predict` writes besides its rows."""

    role = IN_EVAL

    embeddings: bool = False
    """Add each image's `embedding`: the backbone's features, which the head classifies."""
    maps: bool = False
    """Write a class activation map for each finding, or for the likeliest class."""
    output: OutputPath = None
    """The folder for class activation maps. By default, `predictions` in the run's folder."""


class ClassifyConfig(Config):
    """The whole config of the recipe `classify`."""

    defaults: ClassVar = {"checkpoint": {"metric": "auroc"}}

    data: ClassifyDataConfig
    augment: AugmentConfig
    model: ModelConfig
    loss: LossConfig
    metrics: MetricsConfig
    predict: PredictConfig

    def check(self) -> None:
        data = self.data
        if data.crop and data.crop > data.size:
            raise InputError("data.crop is larger than data.size. Lower it, or set it to None.")
        if self.model.frozen_batch_norm and self.model.drop_path:
            raise InputError("model.frozen_batch_norm runs the backbone as in evaluation. Set model.drop_path to 0.")
        if data.votes and (self.loss.uncertain != "ignore" or data.tasks):
            raise InputError("Votes are of one task and are never uncertain. Unset data.tasks and loss.uncertain.")
        if not data.votes and (data.dense or set(DENSE_METRICS) & set(self.watched_metrics.values())):
            raise InputError("data.dense and its metrics need votes. Name their column in data.votes.")


SCHEMA = ClassifyConfig
