"""Small clips and a small model."""

import numpy as np
import soundfile

import jtrain
from jtrain.recipes.caption.recipe import CaptionRecipe

TINY = {
    "batch_size": 4,
    "data.buckets": 1,
    "data.valid_share": 0,
    "augment.share": 0,
    "model.channels": [4],
    "model.pools": [[4, 4]],
    "model.encoder_hidden": 8,
    "model.embedding": 16,
    "model.decoder_hidden": 24,
    "model.feedforward": 16,
    "model.decoder_layers": 1,
    "decode.max_length": 8,
    "optimizer.warmup_steps": 5,
}
CLIPS = {
    "low hum.wav": (200, "a low hum"),
    "café.flac": (700, "<b> a soft tone"),
    "=1+1.ogg": (2000, "one clear beep sounds"),
    "shrill.wav": (5000, "the shrill whistle blows twice"),
}


def tone(hertz, seconds=0.4, rate=16_000):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)


def write_clips(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, (name, (hertz, _)) in enumerate(CLIPS.items()):
        soundfile.write(folder / name, tone(hertz, 0.3 + 0.1 * number), 16_000)
    rows = [f"{name},{caption}\n" for name, (_, caption) in CLIPS.items()]
    (folder / "captions.csv").write_text("file_name,caption\n" + "".join(rows), "utf-8")
    return folder / "captions.csv"


def tiny(name="caption", **keys):
    return jtrain.get_config(name, TINY | {key.replace("__", "."): value for key, value in keys.items()})


def recipe_for(train, **keys):
    return CaptionRecipe(tiny(data__train=train, **keys))


def count_references(candidates, references):
    return [len(texts) for texts in references]
