"""`FeatureLoader`: computing each clip's features once, and keeping them in the memory-mapped cache."""

import numpy as np

from jtrain.data import cache
from jtrain.data.image_cache import ImageCache
from jtrain.recipes.caption.data.audio import Audio
from jtrain.recipes.caption.data.frontend import Frames, FrontEnd


class FeatureLoader:
    """Reads clips through the image cache, whose limit they share. `cache_gb` and `workers` are the `data` keys.

    Precomputed features are cached too, because opening an HDF5 file costs more than the rest of an example.
    """

    def __init__(self, front_end: FrontEnd, cache_gb: float, workers: int | None) -> None:
        self.front_end, self.cache_gb, self.workers = front_end, cache_gb, workers
        self._cache = ImageCache(f"audio {front_end}", cache_gb)

    def frames(self, audio: Audio) -> Frames:
        """Return a clip's features, which may be read-only, or raise `BadInputError`."""
        # They are stored as an image whose four channels are the bytes of a float32.
        if (stored := self._cache.get(key := cache.digest(audio.stamp()))) is not None:
            return stored.view(np.float32)[..., 0]
        frames = np.ascontiguousarray(audio.frames(self.front_end), np.float32)
        self._cache.add(key, frames.view(np.uint8).reshape(*frames.shape, 4))
        return frames
