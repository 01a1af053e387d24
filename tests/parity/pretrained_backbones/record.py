"""python -m tests.parity.pretrained_backbones.record: store what timm and transformers compute with real weights.

Run it in an environment with torch, timm and transformers. It downloads the models.
"""

from pathlib import Path

import numpy as np

MODELS = {
    "vit_tiny": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k@7d3afdd0cf93ad84d986eb2d6bcc5812ebd0b106",
    "convnext_atto": "timm/convnext_atto.d2_in1k@435c0a8d02d5b872e90c8cde36887465982cb399",
    "dinov2_small": "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "vit_base": "google/vit-base-patch16-224@3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "resnet18": "timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "densenet121": "timm/densenet121.tv_in1k@f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
}
SIZES = 224, 100
"""No patch divides the second."""
FILE = Path(__file__).with_name("features.npz")


def picture(size):
    """Waves of several lengths and directions in each channel, and some noise."""
    rng = np.random.default_rng(size)
    places = np.stack(np.mgrid[:size, :size], -1)
    waves = np.sin(places @ rng.normal(0, 0.08, (2, 12))).reshape(size, size, 3, 4).mean(-1)
    return (128 + 100 * waves + rng.integers(-20, 20, waves.shape)).astype(np.uint8)


def features(name, size):
    import timm
    import torch
    import transformers

    repo, revision = name.split("@")
    pixels = torch.tensor(picture(size)).permute(2, 0, 1)[None] / 255
    if repo.startswith("timm/"):
        model = timm.create_model(
            f"hf-hub:{name}", True, num_classes=0, **({"img_size": size} if "vit" in repo else {})
        )
        mean, deviation = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        return model.eval()((pixels - mean) / deviation)[0].detach().numpy()
    model = transformers.AutoModel.from_pretrained(repo, revision=revision).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(repo, revision=revision)
    inputs = processor(picture(size), do_resize=False, do_center_crop=False, return_tensors="pt")
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    return model(**inputs, **options).last_hidden_state[0, 0].detach().numpy()


if __name__ == "__main__":
    np.savez(FILE, **{f"{key}_{size}": features(name, size) for key, name in MODELS.items() for size in SIZES})
