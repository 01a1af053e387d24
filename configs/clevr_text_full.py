"""The engine with OCR tokens, at the original's size. Needs a GPU.

jtrain train --config=clevr_text_full --config.data.train=train_questions.json --config.data.tokens=train_tokens.json
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_engine_full")
    config.model.task = "text"
    return config
