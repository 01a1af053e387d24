"""Runs in the peer's environment: one update of torchvision's DenseNet-121 for each line on stdin."""

import json
import sys

import torch
import torchvision


def main() -> None:
    settings = json.loads(sys.argv[1])
    device, host_images, host_labels = (
        settings["device"],
        torch.rand(settings["image_shape"]),
        torch.tensor(settings["labels"]),
    )
    model = torchvision.models.densenet121(num_classes=host_labels.shape[1]).to(device).train()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    about = {
        "name": f"torchvision {torchvision.__version__} with torch {torch.__version__} on {device}",
        "weights": sum(weight.numel() for weight in model.parameters()),
    }
    for _ in sys.stdin:
        images, labels = host_images.to(device), host_labels.to(device)
        losses = torch.nn.functional.binary_cross_entropy_with_logits(model(images), labels, reduction="none")
        loss = (losses * (labels >= 0)).sum() / (labels >= 0).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(json.dumps(about | {"loss": loss.item()}), flush=True)


if __name__ == "__main__":
    main()
