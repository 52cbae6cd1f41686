"""A kind of data of your own: a dict of two modalities, either of which a row may lack.

Here they are a digit's image, and a tag for each of the ten digits. The model then fills in either from the other.
"""

import argparse
import math
from dataclasses import dataclass

import pyro
import torch

from pyro_vae import VAE, Domain, datasets, plot, register_domain, testing


@register_domain("tagged")
@dataclass
class Tagged(Domain):
    """`{"image": ..., "tags": ...}`, both of bits. What a row lacks is NaN, and a key that all lack is left out."""

    shapes: dict[str, tuple[int, ...]]  # plain values, so they are saved with the model

    @classmethod
    def detect(cls, data):
        if isinstance(data, dict) and data.keys() == {"image", "tags"}:
            return cls({key: tuple(values.shape[1:]) for key, values in data.items()})

    def defaults(self, rows):
        return {"prior": "maf", "decoder": "bernoulli", "missing": True, "net": ("resmlp", {"dropout": 0.0})}

    def read(self, data):
        if unknown := data.keys() - self.shapes.keys():
            raise ValueError(f"the model knows {list(self.shapes)}, and not {list(unknown)}")
        count = len(next(iter(data.values())))
        found = [data.get(key, torch.full((count, *shape), math.nan)) for key, shape in self.shapes.items()]
        return torch.cat([torch.as_tensor(values).flatten(1) for values in found], 1)

    def restore(self, x, like):
        pieces = x.split([math.prod(shape) for shape in self.shapes.values()], 1)
        return {key: piece.unflatten(1, shape) for (key, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def restore_cells(self, scores, like):
        return self.restore(scores, like)

    def pictures(self, x):
        return self.restore(x, None)["image"]


def tagged(digits, lacking=0.0):
    """The digits in such a dict. That share of the rows lack the image, and as many others the tags."""
    lot = torch.rand(len(digits))
    data = {"image": digits.x.clone(), "tags": torch.eye(10)[digits.y]}
    data["image"][lot < lacking], data["tags"][lot >= 1 - lacking] = math.nan, math.nan
    return data


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    pyro.set_rng_seed(0)
    train, test = datasets.mnist()
    data = tagged(train, lacking=0.2)
    testing.check_domain({key: values[:100] for key, values in data.items()})

    vae = VAE.from_data(data)
    vae.fit(data, epochs=args.epochs)
    vae = VAE.load(vae.save("runs/domain/model.safetensors"))

    guesses = vae.impute({"image": test.x[:1000]})["tags"].argmax(1)
    print(f"Tags from images: {(guesses == test.y[:1000]).float().mean():.1%} are right")
    drawn = vae.impute({"tags": torch.eye(10)}, draws=6)
    print("Images from tags:", plot.grid(torch.cat([copy["image"] for copy in drawn]), 10).save("runs/domain/tags.png"))
    print("A new row's tags:", vae.sample(1)["tags"])

    right = tagged(test)
    wrong = right | {"tags": right["tags"].roll(1, 1)}
    print(
        f"Anomaly: {vae.anomaly(right).mean():.2f} with the right tags, and {vae.anomaly(wrong).mean():.2f} with others"
    )
    print("Reconstructions:", plot.reconstructions(vae, right).save("runs/domain/reconstructions.png"))
