"""python -m benchmarks.coco_splits CAPTIONS INSTANCES FOLDER: write COCO's images as train, valid and test files."""

import argparse
import json
from pathlib import Path

import jtrain
from jtrain.data.formats import text
from jtrain.recipes.layout.recipe import LayoutRecipe


def write_splits(captions: str, instances: str, folder: Path) -> None:
    """Validate on the images that `layout_coco_small` holds out, and test on every tenth of the others."""
    config = jtrain.get_config("layout_coco_small", {"data.train": captions, "data.instances": instances})
    splits = LayoutRecipe(config).splits
    if splits.valid is None:
        raise jtrain.InputError(f"{captions} has too few images to hold any out.")
    others, valid = ([scene.image_id for scene in x.dataset.select(x.rows)] for x in (splits.train, splits.valid))
    ids = {"train": set(others) - set(others[::10]), "valid": set(valid), "test": set(others[::10])}
    content = text.read_json(instances)
    annotations = content["annotations"] + text.read_json(captions)["annotations"]
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in ids.items():
        images = [x for x in content["images"] if x["id"] in own]
        part = {"images": images, "annotations": [x for x in annotations if x["image_id"] in own]}
        (folder / f"{name}.json").write_text(json.dumps(content | part))
        print(f"{name}.json: {len(images):,} images")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.coco_splits", description=write_splits.__doc__)
    for argument in ("captions", "instances", "folder"):
        parser.add_argument(argument)
    given = parser.parse_args()
    write_splits(given.captions, given.instances, Path(given.folder))
