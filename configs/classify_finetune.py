"""Fine-tuning any pretrained ViT, ConvNeXt, ResNet or DenseNet on your own images.

jtrain train --config=classify_finetune --config.data.train=FOLDER_OF_CLASSES_OR_CSV
jtrain train --config=classify_finetune --config.data.train=train.csv --config.model.pretrained=facebook/dinov2-small
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("classify")
    config.epochs = 8
    config.batch_size = 16
    config.log_every = "2%"
    config.eval_every = "1 epoch"
    config.eval_examples = 20_000
    config.checkpoint.every = "10 minutes"

    config.data.size = 224
    config.augment.update(zoom=0.1, rotation=5.0, brightness=0.1, contrast=0.1)
    config.model.backbone = "auto"
    config.model.pretrained = "timm/convnext_atto.d2_in1k@435c0a8d02d5b872e90c8cde36887465982cb399"

    config.optimizer.update(name="adamw", learning_rate=3e-4, layer_decay=0.8, weight_decay=0.05, clip_norm=1.0)
    config.optimizer.update(schedule="cosine", warmup_steps="10%", ema_decay=0.99)
    config.optimizer.groups = [{"match": "(bias|scale|gamma|cls_token|pos_embed)$", "weight_decay": 0.0}]
    return config
