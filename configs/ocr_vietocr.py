"""VietOCR's VGG-19 and transformer, trained as its older trainer did. Sized for a GPU.

jtrain import --config=ocr_vietocr vgg_transformer.pth --workdir=runs/imported
jtrain train --config=ocr_vietocr --config.init_from=runs/imported --config.data.train=train.txt
"""

import string

from ml_collections import ConfigDict

import jtrain

# VietOCR's weights hold no vocabulary, so they work only with the characters in this order.
LETTERS = "aàảãáạăằẳẵắặâầẩẫấậbcdđeèẻẽéẹêềểễếệfghiìỉĩíịjklmnoòỏõóọôồổỗốộơờởỡớợpqrstuùủũúụưừửữứựvwxyỳỷỹýỵz"
VOCABULARY = "".join(letter + letter.upper() for letter in LETTERS) + string.digits + string.punctuation + " "


def get_config() -> ConfigDict:
    config = jtrain.default_config("ocr")
    config.steps = 100_000
    config.batch_size = 32
    config.log_every = 200
    config.eval_every = 4000
    config.checkpoint.every = 1000

    config.data.vocabulary = VOCABULARY
    config.data.min_width = 32
    config.data.max_width = 512
    config.data.width_step = 10
    config.data.squeeze = True
    config.data.buckets = 8
    config.augment.colour = 0.1
    config.augment.zoom = 4 / 3

    config.model.architecture = "vietocr"
    config.model.channels = [64, 128, 256, 512, 512]
    config.model.depths = [2, 2, 4, 4, 4]
    config.model.pools = [[2, 2], [2, 2], [2, 1], [2, 1], [1, 1]]
    config.model.features = 256
    config.model.heads = 8
    config.model.feedforward = 2048
    config.model.encoder_layers = 6
    config.model.decoder_layers = 6
    config.model.dropout = 0.1
    config.model.encoder_dropout = 0.5
    config.loss.label_smoothing = 0.1
    config.decode.max_length = 129

    config.optimizer.name = "adam"
    config.optimizer.beta2 = 0.98
    config.optimizer.epsilon = 1e-9
    config.optimizer.schedule = "noam"
    config.optimizer.warmup_steps = 4000
    # The schedule's peak, for VietOCR's factor of 0.1. The version of its trainer that counts epochs uses 0.2.
    config.optimizer.learning_rate = 0.1 / (config.model.features * config.optimizer.warmup_steps) ** 0.5
    return config
