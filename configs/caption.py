"""A small CRNN with an attention GRU, trained by cross-entropy. Takes minutes on a laptop.

jtrain train --config=caption
jtrain train --config=caption --config.data.train=captions.csv --config.data.audio=FOLDER
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("caption")
    config.steps = 1000
    config.batch_size = 32
    config.log_every = 50
    config.eval_every = 250

    config.audio.update(rate=16_000, fft=512, window=512, hop=320, mels=32, floor=1e-8)
    config.augment.update(share=0.5, frames=8, mels=8)
    config.model.update(encoder="crnn", channels=[16, 32, 48], pools=[[2, 2], [2, 2], [1, 2]], encoder_hidden=64)
    config.model.update(embedding=64, decoder_hidden=128, encoder_dropout=0.1, dropout=0.1)
    config.loss.label_smoothing = 0.1
    config.decode.max_length = 30
    config.data.buckets = 2

    config.optimizer.update(name="adamw", learning_rate=4e-3, weight_decay=0.01, clip_norm=1.0)
    config.optimizer.update(schedule="cosine", warmup_steps=50)
    return config
