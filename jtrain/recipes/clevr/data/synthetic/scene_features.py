"""Fixed features that stand in for a frozen ResNet's. They come from a demo scene, and not from its image."""

import numpy as np
from jaxtyping import Float

from jtrain.recipes.clevr.data.synthetic.scenes import ATTRIBUTES, EXTENT, Scenes

CHANNELS = sum(map(len, ATTRIBUTES.values())) + 2


def scene_features(scenes: Scenes, side: int) -> Float[np.ndarray, "count side side channels"]:
    """Put each object's one-hot attributes, and its x and y from -1 to 1, in the nearest free cell."""
    count, places = len(scenes.present), np.asarray(scenes.position) / EXTENT
    one_hots = [np.eye(len(values))[getattr(scenes, name)] for name, values in ATTRIBUTES.items()]
    objects, scene = np.concatenate([*one_hots, places], -1), np.arange(count)
    ticks = (2 * np.arange(side) + 1) / side - 1
    centres = np.stack(np.meshgrid(ticks, -ticks), -1).reshape(-1, 2)
    features = np.zeros((count, side * side, CHANNELS), np.float32)
    for index in range(objects.shape[1]):
        distances = np.linalg.norm(places[:, index, None] - centres, axis=-1)
        cell = np.where(features.any(-1), np.inf, distances).argmin(1)
        features[scene, cell] = objects[:, index] * scenes.present[:, index, None]
    return features.reshape(count, side, side, CHANNELS)
