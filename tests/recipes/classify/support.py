import numpy as np
from PIL import Image

import jtrain
from jtrain.recipes.classify.recipe import ClassifyRecipe

TINY = {"model.backbone": "resnet10", "model.width": 4, "data.size": 32, "batch_size": 8, "metrics.resamples": 50}
TINY["data.blank"] = "negative"  # As in CheXpert's tables, which `write_chexpert` imitates.
HEADER = "Path,Sex,Age,Frontal/Lateral,AP/PA,Edema,Lung Opacity,Fracture\n"
LABELS = [(1, 0, 0), (-1, 1, 0), (0, -1, 0), (0, 1, 0), (1, 1, 0), (0, 0, 0), (1, 0, 0), (0, 1, 0)]


def draw(file, seed, bright=False):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 100, (40, 48), np.uint8) + np.uint8(150 * bright)).save(
        file
    )


def write_chexpert(parent, split="train", first_patient=1):
    """Eight images, of which the first two are one study. Those with edema are bright."""
    folder, rows = parent / "xrays", []
    for index, labels in enumerate(LABELS):
        path = f"xrays/{split}/patient{first_patient + max(index - 1, 0):05}/study1/view{index + 1}.png"
        draw(parent / path, [first_patient, index], bright=labels[0] == 1)
        cells = ",".join(f"{label}.0" if label or index % 2 else "" for label in labels)
        rows.append(f"{path},Male,1,Lateral,,{cells}\n" if index == 1 else f"{path},Female,0,Frontal,AP,{cells}\n")
    (folder / f"{split}.csv").write_text(HEADER + "".join(rows))
    return folder / f"{split}.csv"


def recipe_for(train, config="classify", **keys):
    keys = {"data.train": train, "data.valid_share": 0} | {key.replace("__", "."): value for key, value in keys.items()}
    return ClassifyRecipe(jtrain.get_config(config, TINY | keys))


def labels_of(source):
    return source.dataset.labels[source.rows]
