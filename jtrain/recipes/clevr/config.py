"""The config keys for CLEVR. Their defaults are the original's."""

from typing import Annotated, ClassVar, Literal

from jtrain.errors import InputError
from jtrain.nn.backbone_sizes import RESNET_BLOCKS
from jtrain.recipes.clevr.programs import MAX_TOKENS
from jtrain.schema.core import Config, ImageSplitConfig
from jtrain.schema.keys import (
    ANY_TIME,
    FIXED,
    IN_EVAL,
    ON_RESUME,
    DataPath,
    FileName,
    OutputPath,
    Role,
    Section,
    TrainingPath,
)
from jtrain.schema.types import Count, Fraction, NonNegative, NonNegativeInt, Positive, Rule, at_least, between

Size = tuple[Count, Count]
Widths = Annotated[tuple[Count, ...], Rule(bool, "not empty")]


class ClevrDataConfig(ImageSplitConfig):
    """The question files, and the files that go with each of them."""

    images: TrainingPath = None
    """A folder of images, or an .h5 file of features. By default, where CLEVR's archive or the original has them."""
    valid_images: DataPath = None
    """The images or features of `data.valid`."""
    test_images: DataPath = None
    """The images or features of `data.test`."""
    scenes: TrainingPath = None
    """For expressions: the JSON file of scenes, with each object's mask. By default, where CLEVR-Ref+ has it."""
    valid_scenes: DataPath = None
    """The scenes of `data.valid`."""
    test_scenes: DataPath = None
    """The scenes of `data.test`."""
    scene_size: Size = (320, 480)
    """The height and width of the scenes' run-length masks."""
    tokens: TrainingPath = None
    """For the text task: the JSON file of each image's OCR tokens."""
    valid_tokens: DataPath = None
    """The OCR tokens of `data.valid`."""
    test_tokens: DataPath = None
    """The OCR tokens of `data.test`."""
    shuffle_tokens: bool = False
    """Give each image another one's OCR tokens, as a control."""
    vocabulary: DataPath = None
    """The original's vocab.json. By default, the one beside an .h5 file of questions."""
    families: DataPath = None
    """A JSON file that lists the values of `question_family_index` to keep, in every split."""
    max_functions: Count | None = None
    """Train on only the questions whose program has at most this many functions, as a curriculum's first stage."""
    first: Count | None = None
    """Train on only this many questions, from the start of the file, after the two filters above."""
    valid_first: Count | None = None
    """Validate on only this many questions, from the start of the split."""
    min_count: Annotated[Count, FIXED] = 1
    """Words that occur less often than this are left out of the vocabulary."""
    local_copy: Annotated[DataPath, Role.NOT_SAVED] = None
    """A folder on a faster disk, to which each file of features is copied once. It is not saved with the run."""
    cache_gb: Annotated[NonNegative, ON_RESUME] = 100.0
    """The most disk space, in GB, for the cache. The features of CLEVR's three splits take 80. 0 turns it off."""
    allow_extra_features: Annotated[bool, ANY_TIME] = False
    """Accept questions about only the first images of the original's file of features. It may be another split's."""
    buckets: Count = 1
    """The number of lengths that training questions are padded to."""
    demo_examples: Count = 16_000
    """The number of training scenes in the demo data. Each has 16 questions."""
    demo_grid: Annotated[int | None, between(3, 32), FIXED] = None
    """Replace each demo image by fixed features, which list the objects on a grid with this many cells a side."""


class FeaturesConfig(Section):
    """The frozen ResNet that turns images into features."""

    backbone: Annotated[str | None, Rule(RESNET_BLOCKS.__contains__, "one of " + ", ".join(RESNET_BLOCKS))] = None
    """The ResNet that extracts features from a folder of images. Without it, the model learns from pixels."""
    weights: Annotated[str, Role.FILE] = "timm/resnet101.tv_in1k"
    """The ResNet's weights: a Hugging Face name, or a file in torchvision's layout."""
    size: Annotated[int, between(32, 2048)] = 224
    """The side of the square that images are resized to for the ResNet."""
    stages: Annotated[int, between(1, 4)] = 3
    """How many of the ResNet's stages run."""
    shape: tuple[Count, Count, Count] | None = None
    """The features' channels, height and width, for importing weights that do not state them."""


class StartConfig(Section):
    """Warm starts for one network each."""

    role = Role.WARM_START

    generator: str | None = None
    """A run or export to take the generator from. It overrides `init_from`, and gives an engine a frozen generator."""
    engine: str | None = None
    """A run or export to take the engine from. It overrides `init_from`."""


class TrainConfig(Section):
    """Which networks are trained, and on what."""

    generator: bool = True
    """False freezes the generator."""
    engine: bool = True
    """False freezes the engine, and its BatchNorm statistics."""
    encoder_only: bool = False
    """Train only a baseline's question encoder."""
    on_programs: bool = False
    """Train a joint model's two networks on true programs, instead of by REINFORCE."""


class LossConfig(Section):
    """The weights of the loss terms."""

    answer_weight: NonNegative = 1.0
    """The weight of the cross-entropy on answers or masks. With 0, only the reconstruction is trained."""
    reconstruction_weight: NonNegative = 0.0
    """For the text task: the weight of reconstructing the letters and their positions from the BiLSTM's state."""


class ReinforceConfig(Section):
    """Training the generator from answers alone."""

    decay: Fraction = 0.9
    """The decay of the baseline, which is a moving mean of the reward."""
    samples: Count = 1
    """The programs sampled for each question. With several, each one's baseline is the mean reward of the others."""
    temperature: Positive = 1.0
    """The temperature at which programs are sampled in training."""


class TextConfig(Section):
    """The LSTMs of the generator and of the baselines."""

    embedding: Count = 300
    """The size of a token's embedding."""
    hidden: Count = 256
    """The size of each LSTM's state."""
    layers: Count = 2
    """The number of stacked LSTMs."""
    dropout: Fraction = 0.0
    """The dropout rate between LSTM layers."""


class PixelsConfig(Section):
    """The CNN that takes the ResNet's place when the model learns from pixels."""

    size: Size = (64, 80)
    """The height and width that images are resized to, when the model learns from pixels."""
    channels: Widths = (32, 64)
    """The channels of each layer of the CNN over the pixels."""
    tower: bool = False
    """Add a narrow 3x3 branch beside each layer after the first, in the style of GQN's tower."""


class MaskConfig(Section):
    """The head for referring expressions."""

    size: Size = (320, 320)
    """The height and width at which masks are predicted and scored."""
    widths: Widths = (128, 128, 32, 4)
    """The widths of the mask head's 1x1 layers. The feature map is enlarged after the first."""


class TokensConfig(Section):
    """The BiLSTM over OCR tokens."""

    hidden: Count = 98
    """The size of each direction of the BiLSTM over OCR tokens."""
    channels: Count = 32
    """The channels that the OCR tokens add to the engine's feature map."""


class EngineConfig(Section):
    """The execution engine."""

    modules: Literal["residual", "attention"] = "residual"
    """The kind of module: the original's residual blocks, or attention modules, which are far cheaper."""
    width: Annotated[int, at_least(2)] = 128
    """The channels of the stem and the modules."""
    stem_layers: Count = 2
    """The number of convolutions before the modules."""
    stem_norm: bool = False
    """Use BatchNorm in the stem."""
    kernel: Annotated[Count, Rule(lambda size: size % 2 == 1, "odd")] = 3
    """The kernel size of the stem and of residual modules."""
    residual: bool = True
    """Whether a residual module adds its input to its output."""


class BaselineConfig(Section):
    """The image side of the two CNN baselines."""

    blocks: NonNegativeInt = 0
    """The number of residual blocks in `cnn_lstm`."""
    width: Count = 128
    """The channels of those residual blocks."""
    attention: Count = 512
    """The hidden size of the stacked attention in `cnn_lstm_sa`."""
    rounds: NonNegativeInt = 2
    """The number of rounds of stacked attention."""


class ClassifierConfig(Section):
    """The classifier over answers."""

    projection: NonNegativeInt = 512
    """The width of a 1x1 layer before the pooling, or 0 for none. Attention modules and `cnn_lstm_sa` have none."""
    pool: Count = 2
    """The size of the max-pool before the classifier. Attention modules and `cnn_lstm_sa` have none."""
    hidden: tuple[Count, ...] = (1024,)
    """The widths of the classifier's hidden layers."""
    norm: bool = False
    """Use BatchNorm in the classifier."""
    dropout: Fraction = 0.0
    """The dropout rate in the classifier."""


class ModelConfig(Section):
    """Which networks the model has, and their sizes."""

    architecture: Literal["generator", "engine", "joint", "lstm", "cnn_lstm", "cnn_lstm_sa"] = "joint"
    """The program generator, the execution engine, both together, or one of three baselines."""
    task: Literal["questions", "expressions", "text"] = "questions"
    """Answer questions, predict the masks of referring expressions, or answer questions about OCR tokens."""
    text: TextConfig
    word_vectors: FileName = None
    """A file of word vectors, which initialise the embeddings of new words."""
    pixels: PixelsConfig
    mask: MaskConfig
    tokens: TokensConfig
    engine: EngineConfig
    baseline: BaselineConfig
    classifier: ClassifierConfig


class DecodeConfig(Section):
    """Decoding programs."""

    role = IN_EVAL

    beam: Annotated[int, between(1, 100)] = 1
    """The beam width. 1 is greedy decoding."""
    max_length: Annotated[int, between(1, MAX_TOKENS)] = 30
    """The most tokens in a decoded or sampled program."""


class MetricsConfig(Section):
    """What is scored besides the validation set."""

    role = IN_EVAL

    training_examples: NonNegativeInt = 1000
    """How many training questions are also scored at each evaluation, as `training/accuracy`."""


class PredictConfig(Section):
    """The flags of `jtrain predict`."""

    role = IN_EVAL

    question: str | None = None
    """The question or referring expression for each image."""
    program: str | None = None
    """A program to run on each image, in prefix order."""
    generator: FileName = None
    """A generator's run, which writes the programs for an engine that has no generator."""
    images: FileName = None
    """The images or features of a file of questions."""
    output: OutputPath = None
    """The folder for masks and overlays. By default, `predictions` in the run's folder."""
    submission: OutputPath = None
    """An .h5 file to write the original's `scores`, `probs` and `predicted_programs` to."""
    tokens: FileName = None
    """The JSON file of the images' OCR tokens."""
    modules: bool = False
    """Also write an overlay for each function of a referring expression's program."""


class ClevrConfig(Config):
    """All of the recipe's keys, and what follows from them."""

    defaults: ClassVar = {"checkpoint": {"metric": "accuracy"}}

    data: ClevrDataConfig
    features: FeaturesConfig
    start: StartConfig
    train: TrainConfig
    loss: LossConfig
    reinforce: ReinforceConfig
    model: ModelConfig
    decode: DecodeConfig
    metrics: MetricsConfig
    predict: PredictConfig

    @property
    def is_baseline(self) -> bool:
        return "lstm" in self.model.architecture

    @property
    def has_generator(self) -> bool:
        return self.model.architecture in ("generator", "joint") or bool(self.start.generator)

    @property
    def has_engine(self) -> bool:
        return self.model.architecture in ("engine", "joint")

    @property
    def uses_images(self) -> bool:
        return self.model.architecture not in ("generator", "lstm")

    @property
    def predicts_masks(self) -> bool:
        return self.has_engine and self.model.task == "expressions"

    @property
    def uses_letters(self) -> bool:
        return self.has_engine and self.model.task == "text"

    @property
    def uses_reinforce(self) -> bool:
        return self.model.architecture == "joint" and not self.train.on_programs

    @property
    def trains_generator(self) -> bool:
        return self.model.architecture in ("generator", "joint") and self.train.generator

    def columns(self, training: bool = False) -> list[str]:
        """Name the token columns that examples must have, with the model's input first."""
        if self.model.architecture == "generator":
            return ["words", "functions"]
        columns = ["words" if self.has_generator or self.is_baseline else "functions"]
        if not self.predicts_masks:
            columns.append("answers")
        if training and self.train.on_programs and self.has_generator:
            columns.append("functions")
        return columns

    def check(self) -> None:
        data, train, loss, architecture = self.data, self.train, self.loss, self.model.architecture
        if (self.start.engine and not self.has_engine) or (self.start.generator and self.is_baseline):
            raise InputError(f"A key under start names a network that model.architecture={architecture} does not have.")
        if train.encoder_only and not self.is_baseline:
            raise InputError("train.encoder_only is for the baselines. A module network has train.engine=False.")
        if not (self.is_baseline or self.trains_generator or (self.has_engine and train.engine)):
            raise InputError("train.generator and train.engine leave nothing to train.")
        if (data.images and not (data.train or data.valid)) or (data.valid_images and not data.valid):
            raise InputError("Images are named, but no questions about them. Name those in data.train or data.valid.")
        if self.is_baseline and self.model.task == "expressions":
            raise InputError("A baseline cannot predict masks. Set model.architecture to engine or joint.")
        if self.has_engine and not (loss.answer_weight or (self.uses_letters and loss.reconstruction_weight)):
            raise InputError("The keys under loss leave nothing to train. Only model.task=text has a reconstruction.")


SCHEMA = ClevrConfig
