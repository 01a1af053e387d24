"""Open files in data sets, which must be picklable for worker processes."""

from typing import TYPE_CHECKING, Any, ClassVar

from jtrain.errors import InputError

if TYPE_CHECKING:
    import h5py


class ReopensInWorkers:
    """A mixin for a class that keeps an open file in a `functools.cached_property`.

    Set `handle` to the property's name. The property is left out of the pickle, so each worker opens the file again.
    """

    handle: ClassVar[str]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != self.handle}


def open_hdf5(file: str) -> "h5py.File":
    """Open an HDF5 file for reading, or raise `InputError`."""
    import h5py

    try:
        return h5py.File(file, "r")
    except OSError as error:
        raise InputError(f"{file} cannot be read as HDF5: {error}") from None
