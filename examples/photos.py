"""Train on a folder of your own photographs, and draw new ones. They may have any sizes, and lie in subfolders."""

import argparse
from pathlib import Path

import pyro
from PIL import Image
from torch.utils.data import Dataset, random_split

from pyro_vae import VAE, plot
from pyro_vae.domains.images import read_photo


class Photos(Dataset):
    """Every image under a folder, upright, in colour and cut to a square."""

    def __init__(self, folder: Path, size: int):
        readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
        paths = (path for path in folder.expanduser().rglob("*") if not path.name.startswith("."))
        self.paths, self.size = sorted(path for path in paths if path.suffix.lower() in readable), size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Image.Image:
        return read_photo(self.paths[index], self.size)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--size", type=int, default=32, help="the side of the square, from 16 to 256")
parser.add_argument("--run-dir", type=Path, default="runs/photos")
args = parser.parse_args()

pyro.set_rng_seed(0)
photos = Photos(args.folder, args.size)
if len(photos) < 4:
    parser.error(f"found {len(photos)} images under {args.folder}, and at least 4 are needed")
held = min(500, max(1, len(photos) // 10))
train, test = random_split(photos, [len(photos) - held, held])

vae = VAE.from_data(train)
folder = vae.fit(train, run_dir=args.run_dir).run_dir
print(vae, vae.evaluate(test, samples=4), sep="\n")
print("Reconstructions:", plot.reconstructions(vae, test).save(folder / "reconstructions.png"))
print("Samples:", plot.grid(vae.generate(64)).save(folder / "samples.png"))
