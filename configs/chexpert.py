"""MoCo-CXR's fine-tuning: DenseNet-121 from ImageNet, on CheXpert's 14 findings at 320 px. Sized for a GPU.

jtrain train --config=chexpert --config.data.train=CheXpert-v1.0/train.csv --config.data.valid=CheXpert-v1.0/valid.csv
"""

from ml_collections import ConfigDict

import jtrain

# In the order of the original's outputs, which is not quite that of the CSV's columns.
FINDINGS = [
    *("No Finding", "Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Lesion", "Lung Opacity", "Edema"),
    *("Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other"),
    *("Fracture", "Support Devices"),
]
COMPETITION = ["Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion"]


def get_config() -> ConfigDict:
    config = jtrain.default_config("classify")
    config.epochs = 50
    config.batch_size = 16
    # The original gives these three intervals in examples: 64, 8,192 and 8,192.
    config.log_every = 4
    config.eval_every = 512
    config.checkpoint.every = 512
    config.checkpoint.keep = 10

    config.data.tasks = FINDINGS
    config.data.blank = "negative"  # CheXpert leaves a finding blank if the report does not mention it.
    config.data.size = 320
    config.metrics.tasks = COMPETITION
    config.model.backbone = "densenet121"
    config.model.pretrained = "timm/densenet121.tv_in1k@f0d0f2698a02cb133b09d48396db6e1e46fe9f3b"

    config.optimizer.name = "adam"
    config.optimizer.learning_rate = 1e-4
    # These take effect with optimizer.name=sgd, a step or multi_step schedule, or plateau.metric.
    config.optimizer.momentum = 0.9
    config.optimizer.dampening = 0.9
    config.optimizer.decay_every = 100 * config.eval_every
    config.optimizer.milestones = [evaluations * config.eval_every for evaluations in (50, 125, 250)]
    config.plateau.min_scale = 1e-3
    return config
