"""ResNet-18 from ImageNet, on CheXpert's five competition findings at 128 px. Takes minutes on a small data set.

jtrain train --config=chexpert_small --config.data.train=xrays/train.csv --config.data.valid=xrays/valid.csv
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("classify")
    config.steps = 880
    config.batch_size = 16
    config.log_every = 25
    config.eval_every = 110

    config.data.tasks = ["Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion"]
    config.data.blank = "negative"  # CheXpert leaves a finding blank if the report does not mention it.
    config.data.size = 128
    config.augment.zoom = 0.1
    config.augment.rotation = 5.0
    config.augment.brightness = 0.1
    config.augment.contrast = 0.1
    config.model.backbone = "resnet18"
    config.model.pretrained = "timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf"
    config.model.fine_tune = "layer2,layer3,layer4,head"  # Freezing the first layers saves a quarter of the time.

    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 2e-3
    config.optimizer.weight_decay = 0.05
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 30
    config.optimizer.ema_decay = 0.99
    return config
