"""VietOCR's VGG and transformer at a small size, with no CTC head. Takes minutes on a laptop.

jtrain train --config=ocr_vietocr_small
jtrain train --config=ocr_vietocr_small --config.model.head=seq2seq
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("ocr")
    config.steps = 3000
    config.batch_size = 32
    config.log_every = 100
    config.eval_every = config.checkpoint.every = 1000
    config.data.buckets = 3

    config.model.update(architecture="vietocr", dropout=0.0, encoder_dropout=0.0)
    config.model.update(channels=[8, 24, 48, 64], depths=[1, 1, 1, 1], pools=[[2, 2], [2, 2], [2, 1], [4, 1]])
    config.model.update(features=64, heads=4, feedforward=128, encoder_layers=1, decoder_layers=2)
    config.model.update(embedding=32, encoder_hidden=64, decoder_hidden=96)
    config.decode.max_length = 129

    config.optimizer.update(name="muon", learning_rate=4e-3, weight_decay=0.01, beta2=0.98, clip_norm=1.0)
    config.optimizer.update(schedule="linear", warmup_steps=100, final_scale=0.01)
    return config
