"""VietOCR's VGG-19 and GRU decoder, with its current trainer's one-cycle AdamW and input noise. Sized for a GPU.

jtrain import --config=ocr_vietocr_seq2seq vgg_seq2seq.pth --workdir=runs/imported
jtrain train --config=ocr_vietocr_seq2seq --config.init_from=runs/imported --config.data.train=train.txt
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("ocr_vietocr")
    config.model.head = "seq2seq"
    config.model.encoder_hidden = 256
    config.model.decoder_hidden = 256
    config.model.embedding = 256

    config.augment.colour = 0.0
    config.augment.zoom = 1.0
    config.augment.vietocr = True
    config.loss.input_noise = 0.05

    config.optimizer.name = "adamw"
    config.optimizer.weight_decay = 0.01
    config.optimizer.clip_norm = 1.0
    config.optimizer.learning_rate = 1e-3
    config.optimizer.schedule = "one_cycle"
    config.optimizer.warmup_steps = 0
    config.optimizer.peak_at = 0.1
    config.optimizer.final_scale = 1 / 250_000
    config.optimizer.beta1 = 0.95
    config.optimizer.peak_beta1 = 0.85
    return config
