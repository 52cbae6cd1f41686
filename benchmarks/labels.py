"""Learning from a few labels, beside classifiers that get the labelled rows alone.

    python benchmarks/labels.py mnist --labels 100 3000
    python benchmarks/labels.py FOLDER --labels 100    # Fashion-MNIST's gzipped IDX files
    python benchmarks/labels.py magic.csv.gz --labels 100    # a table whose last column is the label

Images are thresholded, and each class has as many labels. A table's are taken at random, from 5,000 training rows.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch
from common import header, seconds
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from table_measures import standardised

from pyro_vae import VAE, datasets


def idx(path, start):
    return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=start))


def read(source):
    """The training rows, their labels, the test rows and theirs."""
    if source == "mnist":
        return [column for part in datasets.mnist() for column in (part.x, part.y.long())]
    if (path := Path(source)).is_dir():
        parts = [
            (path / f"{part}-images-idx3-ubyte.gz", path / f"{part}-labels-idx1-ubyte.gz") for part in ("train", "t10k")
        ]
        pairs = [((idx(x, 16) > 127).float().reshape(-1, 1, 28, 28), idx(y, 8).long()) for x, y in parts]
        return [column for pair in pairs for column in pair]
    frame = pd.read_csv(path).sample(10_000, random_state=0)
    y = torch.tensor(pd.factorize(frame.pop(frame.columns[-1]))[0])
    return frame[:5000], y[:5000], frame[5000:], y[5000:]


def calibration_error(probabilities, y, bins=15):
    confidence, guess = probabilities.max(1)
    gaps = torch.zeros(bins).index_add(
        0, (confidence * bins).long().clamp(max=bins - 1), confidence - (guess == y).float()
    )
    return float(gaps.abs().sum() / len(y))


def once(x, y, x_test, y_test, count, seed, epochs):
    pyro.set_rng_seed(seed)
    order, classes = torch.randperm(len(y)), int(y.max()) + 1
    if isinstance(x, pd.DataFrame):
        told, vae, flat = order[:count], VAE.from_data(x, classes=range(classes)), standardised(x, x_test)
    else:
        told = torch.cat([order[y[order] == label][: count // classes] for label in range(classes)])
        vae, flat = VAE("maf", classes=classes), [rows.flatten(1).numpy() for rows in (x, x_test)]
    labels = torch.full((len(y),), torch.nan).index_copy(0, told, y[told].float())
    found = {"seconds": seconds(lambda: vae.fit((x, labels), epochs=epochs, progress=False))}
    probabilities = vae.predict(x_test, probabilities=True)
    found["accuracy"] = float((probabilities.argmax(1) == y_test).float().mean())
    found["calibration error"] = calibration_error(probabilities, y_test)
    peers = {"logistic": LogisticRegression(max_iter=1000), "trees": HistGradientBoostingClassifier()}
    return found | {name: peer.fit(flat[0][told], y[told]).score(flat[1], y_test) for name, peer in peers.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--labels", type=int, nargs="+", default=[100])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int)
    options = parser.parse_args()
    header()
    data = read(options.source)
    for count in options.labels:
        runs = pd.DataFrame([once(*data, count, seed, options.epochs) for seed in range(options.seeds)])
        print(options.source, count, "labels:", runs.mean().round(4).to_dict(), flush=True)
