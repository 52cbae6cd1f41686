"""The Fréchet distance between sets of images, in the pooled features of timm's resnet18.a1_in1k at 96 pixels."""

import torch
import torch.nn.functional as F


class Frechet:
    """Measures against `real`. Images are channels-first, from 0 to 1."""

    def __init__(self, real: torch.Tensor):
        import timm

        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
        self.real = self.features(real)

    @torch.no_grad()
    def features(self, images: torch.Tensor) -> torch.Tensor:
        mean, deviation = (torch.tensor(self.network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        resized = (F.interpolate(batch.float().clamp(0, 1), 96, mode="bilinear") for batch in images.split(100))
        return torch.cat([self.network((batch - mean) / deviation) for batch in resized]).double()

    def __call__(self, images: torch.Tensor) -> float:
        return between(self.features(images), self.real)


def between(first: torch.Tensor, second: torch.Tensor) -> float:
    """The distance between the normals that fit two sets of features."""
    a, b = first.T.cov(), second.T.cov()
    shared = torch.linalg.eigvals(a @ b).sqrt().real.sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + a.trace() + b.trace() - 2 * shared)
