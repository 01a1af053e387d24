"""Files that stay open while a data set is read."""

from typing import Any, ClassVar

import h5py

from jtrain.errors import InputError


class Reopens:
    """Pickles without the cached property named in `handle`, so that each worker process opens the file anew."""

    handle: ClassVar[str]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != self.handle}


def open_hdf5(file: str) -> h5py.File:
    try:
        return h5py.File(file, "r")
    except OSError as error:
        raise InputError(f"{file} cannot be read as HDF5: {error}") from None
