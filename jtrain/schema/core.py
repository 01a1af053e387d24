"""The keys that every config has. A recipe's `config.py` extends them with its own."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from jtrain.errors import InputError, nearest
from jtrain.schema.durations import Duration, Period, StepRange, Time
from jtrain.schema.keys import (
    ANY_TIME,
    IN_EVAL,
    ON_RESUME,
    DataPath,
    Role,
    Section,
    TrainingPath,
    as_tuples,
    declared_keys,
)
from jtrain.schema.types import (
    Count,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    Probability,
    Rule,
    Seed,
    check_value,
)

START_KEYS = ("init_from", "branch_from")
"""The keys that name what the whole model starts from."""

ScheduleName = Literal["constant", "linear", "cosine", "exponential", "step", "multi_step", "noam", "one_cycle"]
TrackerName = Literal["wandb", "mlflow"]
MeshAxis = Literal["data", "model"]
MESH_AXES = DATA_AXIS, MODEL_AXIS = "data", "model"
_IMPORT_PATH = Rule(lambda name: "." in name or ":" in name, "an import path such as optax.lion")


class HostsConfig(Section):
    """Training on several hosts."""

    role = ANY_TIME | Role.NOT_SAVED

    coordinator: str | None = None
    """`HOST:PORT` of host 0, for training on several hosts."""
    count: Count | None = None
    """The number of hosts."""
    id: NonNegativeInt | None = None
    """This host's number, from 0."""
    bind: str | None = None
    """Where host 0 listens, if not at `hosts.coordinator`. With neither, it listens at its machine's own name."""
    detect: bool = False
    """Let JAX find the cluster on Slurm or Cloud TPU, which may query a metadata server."""


class MeshConfig(Section):
    """The grid of devices, whose axes are `data` and `model`."""

    role = ANY_TIME

    model: Count = 1
    """The devices along the `model` axis, over which annotated weights are split. `data` has the rest."""
    rules: tuple[tuple[str, MeshAxis | tuple[MeshAxis, ...] | None], ...] = ()
    """The mesh axis that each of Flax's logical names stands for, or None, as in `[['hidden', 'model']]`."""


class DataConfig(Section):
    """Where the data is, and how it is loaded.

    Example:
        >>> class Data(jtrain.schema.DataConfig):
        ...     glossary: jtrain.schema.DataPath = None
        >>> Data(train="lines.txt").glossary
    """

    role = IN_EVAL

    train: TrainingPath = None
    """The training data. Without it, a built-in recipe trains on its demo data."""
    valid: DataPath = None
    """The validation data. Without it, a built-in recipe holds out part of `data.train`."""
    test: DataPath = None
    """The test data. Training never reads it, and `jtrain eval --split=test` scores it."""
    root: DataPath = None
    """The folder that relative paths inside a data file start from. By default, that file's own folder."""
    workers: Annotated[NonNegativeInt | None, ON_RESUME] = None
    """Processes that read data; 0 uses one thread. By default, the cores that the steps leave idle."""


class SplitConfig(DataConfig):
    """The `data` keys of a `DatasetRecipe`.

    Example:
        >>> class Data(jtrain.schema.SplitConfig):
        ...     column: str = "label"
        >>> Data().valid_share
        0.1
    """

    valid_share: Fraction = 0.1
    """The share of `data.train` that is held out when `data.valid` is not set. The seed does not change which."""
    skip_bad_rows: bool = False
    """Leave bad rows out and count them, instead of stopping with a list of them."""


class ImageSplitConfig(SplitConfig):
    """The `data` keys of the recipes that read image files.

    Example:
        >>> jtrain.schema.ImageSplitConfig(cache_gb=1).cache_gb
        1
    """

    cache_gb: Annotated[NonNegative, ON_RESUME] = 32.0
    """The most disk space, in GB, for the cache of images, scans, labels and features. 0 turns it off."""


def _is_group(group: Mapping[str, Any]) -> bool:
    return "match" in group and bool(check_group(group))


class OptimizerConfig(Section):
    """The update rule and the learning-rate schedule."""

    name: Literal["adam", "adamw", "sgd", "muon"] | Annotated[str, _IMPORT_PATH] = "adamw"
    """The update rule. With `adam`, weight decay is coupled L2. `muon` is Muon for kernels, and AdamW for the rest."""
    arguments: dict[str, Any] | None = None
    """Keyword arguments for an update rule that is named by its import path."""
    learning_rate: NonNegative = 1e-3
    """The learning rate at the peak of the schedule."""
    base_batch_size: Count | None = None
    """The batch that the learning rates suit. They are scaled to the run's: linearly for `sgd`, else by the root."""
    layer_decay: Annotated[Positive, Rule(lambda share: share <= 1, "at most 1")] = 1.0
    """Each layer's learning rate, as a share of the next layer's. The recipe says what a layer is."""
    accumulate: Count = 1
    """Gradient accumulation: the number of micro-batches in one update."""
    weight_decay: NonNegative = 0.0
    """Weight decay, on every trainable parameter."""
    clip_norm: Positive | None = None
    """Clip the gradient to this global norm."""
    beta1: Fraction = 0.9
    """The decay of Adam's first moment."""
    beta2: Fraction = 0.999
    """The decay of Adam's second moment."""
    epsilon: Positive = 1e-8
    """Added to Adam's denominator."""
    momentum: Fraction = 0.0
    """SGD's momentum."""
    dampening: Fraction = 0.0
    """SGD's dampening."""
    stacked: bool = False
    """For `muon`: the first axis of each kernel counts layers, whose updates are orthogonalised one by one."""
    schedule: ScheduleName = "constant"
    """The shape of the learning-rate schedule."""
    warmup_steps: Duration = 0
    """The length of a linear warm-up, which multiplies any schedule."""
    final_scale: Probability = 0.0
    """Where `linear`, `cosine`, `exponential` and `one_cycle` end, as a share of the peak."""
    decay_factor: Positive = 0.1
    """What `step` and `multi_step` multiply the learning rate by."""
    decay_every: Period = 1000
    """The interval between two decays of `step`."""
    milestones: tuple[Period, ...] = ()
    """The points at which `multi_step` decays."""
    peak_at: Fraction = 0.1
    """Where `one_cycle` peaks, as a share of the run."""
    peak_beta1: Fraction | None = None
    """With `one_cycle`, `beta1` moves to this value at the peak, and back."""
    groups: tuple[Annotated[dict[str, Any], Rule(_is_group, "like {'match': 'REGEX', ...}")], ...] = ()
    """Parameter groups, chosen by path. Each may be `frozen`, or have its own optimiser keys."""
    ema_decay: Fraction | None = None
    """Keep an exponential moving average of the weights, which evaluation, checkpoints and exports then use."""

    @property
    def is_imported(self) -> bool:
        return _IMPORT_PATH.holds(self.name)

    @property
    def durations(self) -> tuple[int | str, ...]:
        return self.warmup_steps, self.decay_every, *self.milestones

    def in_steps(self, convert: Callable[[int | str], int]) -> "OptimizerConfig":
        """Return these settings with each of their `durations` as a number of updates."""
        warmup_steps, decay_every, *milestones = map(convert, self.durations)
        return dataclasses.replace(self, warmup_steps=warmup_steps, decay_every=decay_every, milestones=(*milestones,))

    def at_batch(self, examples: int) -> "OptimizerConfig":
        """Return these settings with each learning rate scaled for updates of so many examples."""
        if self.base_batch_size is None:
            return self
        ratio = examples / self.base_batch_size

        def scaled_rate(keys: OptimizerConfig) -> float:
            # These powers keep the noise of training the same: Goyal et al. (2017), and Malladi et al. (2022).
            power = 1 if keys.name in ("sgd", "optax.sgd") else 0.5
            return keys.learning_rate * ratio**power

        groups = tuple(group | {"learning_rate": scaled_rate(self.for_group(group))} for group in self.groups)
        return dataclasses.replace(self, learning_rate=scaled_rate(self), groups=groups, base_batch_size=examples)

    def for_group(self, group: Mapping[str, Any]) -> "OptimizerConfig":
        """Return these settings with the keys that one parameter group sets."""
        own = {name: as_tuples(value) for name, value in check_group(group).items() if name not in ("match", "frozen")}
        # One update rule's arguments mean nothing to another.
        if own.get("name", self.name) != self.name:
            own.setdefault("arguments", None)
        return dataclasses.replace(self, **own)


def check_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """Check an entry of `optimizer.groups` against the optimiser's own keys."""
    keys = declared_keys(OptimizerConfig)
    shared = "accumulate", "base_batch_size", "groups", "ema_decay", "layer_decay"
    hints = {"match": str, "frozen": bool} | {name: key.hint for name, key in keys.items() if name not in shared}
    unknown = sorted(group.keys() - hints.keys())
    if unknown:
        raise InputError(f"An optimiser group has no key {unknown[0]}. The nearest is {nearest(unknown[0], hints)}.")
    checked = {name: check_value(f"A group's {name}", value, hints[name]) for name, value in group.items()}
    try:
        re.compile(checked["match"])
    except re.error as error:
        raise InputError(f"The optimiser group {group['match']!r} is not a regular expression: {error}.") from None
    return checked


class PlateauConfig(Section):
    """Lowering the learning rate when validation stops improving."""

    metric: str | None = None
    """Lower the learning rate when this validation metric stops improving. Off until it is set."""
    patience: NonNegativeInt = 2
    """The learning rate is cut when more than this many evaluations in a row bring no improvement."""
    factor: Probability = 0.1
    """What each cut multiplies the learning rate by."""
    threshold: NonNegative = 0.0
    """The relative gain that counts as an improvement."""
    min_scale: Probability = 0.0
    """The lowest share of the scheduled learning rate that cuts can reach."""


class EarlyStoppingConfig(Section):
    """Ending the run when validation stops improving."""

    role = ON_RESUME

    metric: str | None = None
    """End the run when this validation metric stops improving. Off until it is set."""
    patience: Count = 5
    """The run ends when this many evaluations in a row bring no improvement."""
    threshold: NonNegative = 0.0
    """The relative gain that counts as an improvement."""


class CheckpointConfig(Section):
    """When checkpoints are saved, and which are kept."""

    role = ON_RESUME

    every: Duration | Time = 500
    """The interval between saves, which may be a time in seconds, minutes or hours. Every evaluation saves too."""
    keep: Count = 3
    """How many of the best checkpoints are kept, besides the latest."""
    metric: str = "loss"
    """The validation metric that ranks checkpoints."""


class Config(Section):
    """The root of a typed config.

    Example:
        >>> class Model(jtrain.Section):
        ...     width: jtrain.schema.Count = 64
        >>> class Keys(jtrain.Config):
        ...     model: Model
        ...     def check(self):
        ...         if self.model.width % 4:
        ...             raise jtrain.InputError("model.width must divide among 4 heads.")
        >>> class Mine(jtrain.Recipe):
        ...     schema = Keys
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """A recipe's own defaults for the core's keys, nested."""

    recipe: str | None = None
    """A built-in recipe's name, or `package.module:Class`."""
    seed: Seed = 0
    """Decides the initial parameters, the order of batches, augmentation and dropout."""
    steps: Annotated[NonNegativeInt | None, ON_RESUME] = None
    """The run's length in optimiser updates. Overriding it unsets `epochs`."""
    epochs: Annotated[NonNegativeInt | None, ON_RESUME] = None
    """The run's length in passes over the data. Overriding it unsets `steps`; if both are set, the shorter applies."""
    batch_size: Annotated[Count, IN_EVAL] = 32
    """The examples in one micro-batch, over all devices. A bucket is split evenly, so some batches are smaller."""
    per_device_batch_size: Annotated[Count | None, IN_EVAL] = None
    """Sets `batch_size` to this times the devices that a run starts on. Overriding `batch_size` unsets it."""
    log_every: Annotated[Duration, ON_RESUME] = 50
    """The interval between rows of the training log. 0 logs only at the end."""
    log_to: Annotated[TrackerName | tuple[TrackerName, ...] | None, ON_RESUME] = None
    """Experiment trackers that also get the config and the metrics: Weights & Biases, MLflow, or both."""
    eval_every: Annotated[Duration, ON_RESUME] = 500
    """The interval between evaluations. 0 evaluates only at the end."""
    eval_examples: Count | None = None
    """During training, score at most this many examples of each validation set, spread evenly."""
    init_from: str | None = None
    """Warm start from a run's best checkpoint, from `RUN@STEP`, or from an export or the original's weight file."""
    branch_from: str | None = None
    """Go on from a run's latest checkpoint, or `RUN@STEP`, with its optimiser's state and its place in the data."""
    partial_start: Annotated[bool, ON_RESUME] = False
    """Allow a warm start that fits only part of the model. The rest starts from random weights."""
    precision: Annotated[Literal["float32", "bfloat16"], ANY_TIME] = "float32"
    """What the layers compute in. Parameters, statistics, softmaxes and losses stay float32."""
    matmul_precision: Annotated[Literal["default", "high", "highest"] | None, ANY_TIME] = None
    """How an accelerator multiplies float32 arrays. Only `highest` keeps all their bits. Unset, JAX decides."""
    parallel: Annotated[Literal["jit", "pmap"], ANY_TIME] = "jit"
    """How the step is spread over devices. `pmap` is for one host."""
    shard_weights: Annotated[bool, ANY_TIME] = False
    """Split the parameters and optimiser state among the devices, instead of copying them to each."""
    remat: Annotated[bool, ANY_TIME] = False
    """Gradient checkpointing: recompute each layer in the backward pass, instead of keeping its activations."""
    deterministic: Annotated[bool, ANY_TIME] = False
    """On a GPU, use only kernels that give the same bits in every run."""
    steps_per_call: Annotated[Count | None, ANY_TIME] = None
    """The most updates in one dispatch to the devices. Unset, it is chosen from the size of a step."""
    profile: Annotated[bool | StepRange, ANY_TIME | Role.NOT_SAVED] = False
    """Trace a range of steps into `tensorboard/plugins/profile/`, for XProf or Perfetto. True means five early ones."""
    max_skipped: Annotated[Count, ON_RESUME] = 10
    """The run stops after this many steps in a row whose loss or gradient is not finite."""
    hosts: HostsConfig
    mesh: MeshConfig
    data: DataConfig
    optimizer: OptimizerConfig
    plateau: PlateauConfig
    early_stopping: EarlyStoppingConfig
    checkpoint: CheckpointConfig

    @property
    def watched_metrics(self) -> dict[str, str]:
        """The validation metrics that training acts on, by the section that names each."""
        sections: dict[str, str | None] = {"checkpoint": self.checkpoint.metric, "plateau": self.plateau.metric}
        sections["early_stopping"] = self.early_stopping.metric
        return {section: metric for section, metric in sections.items() if metric is not None}

    @property
    def examples_per_update(self) -> int:
        return self.batch_size * self.optimizer.accumulate

    def batch_size_on(self, devices: int) -> int:
        """Return the batch of a new run, or of a trained model, whose rows are divided among so many devices."""
        return self.per_device_batch_size * devices if self.per_device_batch_size else self.batch_size

    def check(self) -> None:
        """Raise an `InputError` if keys contradict each other. A recipe's config overrides this."""
