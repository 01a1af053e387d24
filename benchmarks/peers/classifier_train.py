"""Runs in the peer's environment: one update of torchvision's DenseNet-121, or of one of timm's networks."""

import torch
import torchvision

from benchmarks.peers.serving import Server


def main() -> None:
    server = Server()
    host_images = torch.rand(server.settings["image_shape"])
    host_labels = torch.tensor(server.settings["labels"])
    backbone, tasks = server.settings["backbone"], host_labels.shape[1]
    if backbone == "densenet121":
        model = torchvision.models.densenet121(num_classes=tasks).to(server.device).train()
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)
        name = f"torchvision {torchvision.__version__}"
    else:
        import timm

        model = timm.create_model(backbone, num_classes=tasks).to(server.device).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        name = f"timm {timm.__version__}"

    def loss() -> torch.Tensor:
        images = host_images.to(server.device)
        labels = host_labels.to(server.device)
        losses = torch.nn.functional.binary_cross_entropy_with_logits(model(images), labels, reduction="none")
        return (losses * (labels >= 0)).sum() / (labels >= 0).sum()

    server.serve_updates(model, loss, optimizer.step, name=name)


if __name__ == "__main__":
    main()
