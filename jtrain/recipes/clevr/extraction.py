"""A fixed ResNet's features of images, and files of them."""

import functools
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence

import filelock
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from jaxtyping import Float, UInt8
from ml_collections import ConfigDict

from jtrain.core import weights
from jtrain.core.recipe import Variables
from jtrain.core.renaming import Renamer
from jtrain.data import cache, hub
from jtrain.data.handles import open_hdf5
from jtrain.errors import InputError, TrainingError
from jtrain.nn.backbones import Resnet
from jtrain.recipes.clevr.stores import DONE, NAMES, FileStore

logger = logging.getLogger(__name__)

# ImageNet's last deviation is 0.225. The original has 0.224, and its trained weights expect that.
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.224]], np.float32)
_AT_A_TIME = 16
_SOURCE = "made_from"


class Extractor:
    def __init__(self, settings: ConfigDict) -> None:
        self._settings, self.size = settings, (settings.size, settings.size)
        self._net = Resnet(kind=settings.backbone or "resnet101", stages=settings.stages)
        self._compiled = jax.jit(self._apply)

    @functools.cached_property
    def _shapes(self) -> tuple[jax.ShapeDtypeStruct, Variables]:
        start = functools.partial(self._net.init_with_output, training=False)
        return jax.eval_shape(start, jax.random.key(0), jnp.zeros((1, *self.size, 3)), jnp.ones(1, bool))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shapes[0].shape[1:]

    @functools.cached_property
    def _variables(self) -> Variables:
        source, stages = self._settings.weights, self._settings.stages
        left_out = ("fc.", *(f"layer{stage}." for stage in range(stages + 1, 5)))
        tensors = weights.read_pytorch(hub.weights_file(source)).tensors
        renamer = Renamer({name: tensor for name, tensor in tensors.items() if not name.startswith(left_out)})
        renamer.backbone()
        remedy = "Set features.backbone to its network."
        weights.check_fit(renamer.result(), weights.by_path(self._shapes[1]), source, remedy)
        return jax.device_put(weights.as_variables(renamer.result()))

    def _apply(self, variables: Variables, pixels: UInt8[jax.Array, "b size size 3"]) -> jax.Array:
        normalised = (pixels / 255 - _MEAN) / _DEVIATION
        return jnp.asarray(self._net.apply(variables, normalised, jnp.ones(len(pixels), bool), training=False))

    def traced(self, pixels: UInt8[jax.Array, "b size size 3"]) -> Float[jax.Array, "b h w c"]:
        """For use inside another compiled program."""
        with jax.ensure_compile_time_eval():
            variables = self._variables
        return self._apply(variables, pixels)

    def __call__(self, pixels: Sequence[UInt8[np.ndarray, "size size 3"]]) -> Float[np.ndarray, "b h w c"]:
        return np.asarray(self._compiled(self._variables, np.stack(pixels)))

    def identity(self, files: Mapping[int, str]) -> str:
        """Sum up what the features of these files depend on, without reading them."""
        listed = [(image, os.path.basename(path), os.path.getsize(path)) for image, path in sorted(files.items())]
        return hashlib.sha256(
            ascii((self._net.kind, self._settings.weights, self.size, self.shape, listed)).encode()
        ).hexdigest()

    def cached(self, files: Mapping[int, str]) -> str:
        stamps = ascii([self.identity(files), *map(cache.file_stamp, files.values())])
        file = cache.cache_folder() / "features" / f"{hashlib.sha256(stamps.encode()).hexdigest()[:32]}.h5"
        self.write(files, str(file))
        return str(file)

    def write(self, files: Mapping[int, str], output: str) -> None:
        """Write each image's features in the row of its index, going on from where an earlier try stopped."""
        try:
            os.makedirs(os.path.dirname(os.path.abspath(output)), exist_ok=True)
            with filelock.FileLock(f"{output}.lock"):
                if not os.path.exists(output):
                    self._create(files, output)
                with open_hdf5(output) as opened:
                    source, done = opened.attrs.get(_SOURCE), opened.attrs.get(DONE)
                if source != self.identity(files):
                    raise InputError(f"{output} was made from other images or with other settings. Name a new file.")
                if done is not None:
                    self._fill(files, output, int(done))
        except OSError as error:
            raise TrainingError(f"{output} cannot be written: {error}. The same command goes on from here.") from None

    def _create(self, files: Mapping[int, str], output: str) -> None:
        """The layout is settled first and never changes, so a kill while the rows are filled in cannot break it."""
        self._variables  # noqa: B018 - Wrong weights should leave no file behind.
        height, width, channels = self.shape
        names = [os.path.basename(files.get(image, "")).encode(errors="replace") for image in range(max(files) + 1)]
        with h5py.File(partial := f"{output}.partial", "w") as opened:
            features = opened.create_dataset("features", (len(names), channels, height, width), np.float32)
            features[-1] = 0
            opened.create_dataset(NAMES, data=names, dtype=h5py.string_dtype())
            opened.attrs.update({_SOURCE: self.identity(files), DONE: 0})
        os.replace(partial, output)

    def _fill(self, files: Mapping[int, str], output: str, done: int) -> None:
        order, store = sorted(files), FileStore(files, self.size)
        gigabytes = len(order) * np.prod(self.shape) * 4e-9
        logger.info(
            "Writing the features of %d images, %.1f GB, to %s; %d are done.", len(order), gigabytes, output, done
        )
        with h5py.File(output, "r+") as opened, tqdm.tqdm(total=len(order), initial=done, disable=None) as progress:
            for start in range(done, len(order), _AT_A_TIME):
                chunk = order[start : start + _AT_A_TIME]
                pixels = [*map(store.read, chunk)]
                # A short last chunk is padded, to spare a second compilation.
                features = self(pixels + pixels[:1] * (min(len(order), _AT_A_TIME) - len(chunk)))
                for image, maps in zip(chunk, features, strict=False):
                    opened["features"][image] = np.moveaxis(maps, -1, 0)
                opened.flush()
                opened.attrs.modify(DONE, start + len(chunk))
                progress.update(len(chunk))
            del opened.attrs[DONE]
