"""AudioCaption's CNN10 with an attention GRU, at its sizes and settings. Needs a GPU to train.

jtrain train --config=caption_clotho --config.data.train=clotho_captions_development.csv --config.data.audio=development

The original's DCASE 2021 entry starts from a CNN10 that was pretrained on AudioSet, and this from random weights.
To follow it, download that file and add --config.start.encoder=cnn10_unbalanced.pth.
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("caption")
    config.epochs = 25
    config.batch_size = 32
    config.eval_every = "1 epoch"

    config.data.update(standardise=False, buckets=4)
    config.augment.share = 0.2
    config.model.update(encoder="cnn10", decoder="attention_gru")
    config.loss.update(label_smoothing=0.1, scheduled_sampling="linear")

    config.optimizer.update(name="adam", learning_rate=5e-4, clip_norm=0.5)
    config.optimizer.update(schedule="exponential", warmup_steps=3000, final_scale=1e-3)
    return config
