"""Each verb on one row and on many, each part's step, recording, scaling, memory and the import."""

import argparse
import copy
import math
import runpy
import statistics
import string
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from common import header, interleave, seconds, spread

from pyro_vae import VAE, audit, compare, datasets
from pyro_vae.estimator import VAEEstimator
from pyro_vae.registry import PRIORS
from pyro_vae.training import Trainer, plan

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "parts", nargs="*", default=["verbs", "special", "around", "steps", "backends", "recording", "process"]
)
parser.add_argument("--rows", type=int, default=10_000)
args = parser.parse_args()
train, test = datasets.mnist()


def frame(count: int) -> pd.DataFrame:
    """Sixteen numbers and seven categories, with a twentieth of the numbers missing."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(count, 5)) @ rng.normal(size=(5, 23)) + rng.normal(size=(count, 23))
    numbers = {f"n{k}": np.where(rng.random(count) < 0.05, np.nan, values[:, k].round(2)) for k in range(16)}
    return pd.DataFrame(numbers | {f"c{k}": pd.cut(values[:, k], 4, labels=list("abcd")) for k in range(16, 23)})


def series(count: int) -> list[np.ndarray]:
    """Random walks of five channels and 20 to 80 steps."""
    rng = np.random.default_rng(0)
    return [rng.normal(size=(steps, 5)).cumsum(0) for steps in rng.integers(20, 81, count)]


def words(count: int) -> list[str]:
    """Random strings of 5 to 40 letters."""
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(list(string.ascii_lowercase), size)) for size in rng.integers(5, 41, count)]


def cases() -> dict[str, tuple[VAE, object]]:
    """Each model with its rows. The slow ones get fewer."""
    digits, labels = train.x[: args.rows], train.y[: args.rows]
    found = {prior: (VAE(prior), digits) for prior in PRIORS if prior not in ("pyramid", "recurrent")}
    found |= {f"net {net}": (VAE(net=net), digits) for net in ("mlp", "conv")}
    found |= {f"encoder {encoder}": (VAE(encoder=encoder), digits) for encoder in ("full", "iaf")}
    found["maf given a label"] = VAE("maf", classes=10, conditioned=("prior", "encoder")), (digits, labels)
    two_sites = runpy.run_path(str(Path(__file__).parents[1] / "examples/hierarchy.py"))["TwoLevelVAE"]
    found["two sites"] = two_sites(), digits
    counts = scipy.sparse.csr_matrix(np.random.default_rng(0).poisson(0.1, (args.rows // 5, 3000)))
    photos = torch.randint(256, (args.rows // 20, 3, 40, 56), dtype=torch.uint8)
    for name, x in {"table": frame(args.rows), "counts": counts, "photographs": photos}.items():
        found[name] = VAE.from_data(x).initialize(x), x
    for name, x in {"series": series(args.rows // 20), "tokens": words(args.rows // 5)}.items():
        found[name] = VAE.from_data(x), x
        found[name][0].fit(x, epochs=1, progress=False)  # or its draws would be of any length
    found["photographs"] = found["photographs"][0], photos[:50]
    found["photographs, pyramid"] = VAE.from_data(photos, prior="pyramid").initialize(photos), photos
    found["photographs, categorical"] = VAE(decoder="categorical", shape=photos.shape[1:]), photos[:50]
    return found


def length(x: object) -> int:
    return len(x) if isinstance(x, list) else x.shape[0]


def verbs() -> None:
    print("ms for one row / µs a row for many; one draw a row\n")
    print(
        "| model | embed | reconstruct | sample | log_prob | anomaly | impute | save and load, ms |\n"
        + "|---" * 8
        + "|"
    )
    for name, (vae, data) in cases().items():
        x, one = (data[0], tuple(part[:1] for part in data)) if vae.classes else (data, data[:1])

        def sample(data: object, vae: VAE = vae) -> None:
            vae.sample(len(data[1]), data[1]) if vae.classes else vae.sample(length(data))

        cells = []
        for work in (vae.embed, vae.reconstruct, sample, partial(vae.log_prob, samples=1), vae.anomaly, vae.impute):
            try:
                single = min(seconds(partial(work, one)) for _ in range(2))
                cells.append(f"{1e3 * single:.1f} / {1e6 * seconds(partial(work, data)) / length(x):.0f}")
            except ValueError:  # the model has no such verb
                cells.append("")
        with tempfile.TemporaryDirectory() as folder:
            files = seconds(lambda vae=vae: type(vae).load(vae.save(Path(folder, "model"))))
        print("|", " | ".join([name, *cells, f"{1e3 * files:.0f}"]), "|", flush=True)


def special() -> None:
    """What only some models are asked."""
    table, walks, digits, labels = frame(args.rows), series(args.rows // 50), train.x[:2000], train.y[:2000]
    photos, texts = torch.randint(256, (100, 3, 40, 56), dtype=torch.uint8), words(500)
    cells = scipy.sparse.csr_matrix(np.random.default_rng(0).poisson(0.1, (1000, 3000)))
    tables, steps, images, tokens = (VAE.from_data(x) for x in (table, walks, photos, texts))
    classifier, batches = VAE("maf", classes=10), VAE.from_data((cells, ["old"] * 1000), classes=["old"])
    for vae, data in [(tables, table), (steps, walks), (tokens, texts), (classifier, (digits, labels))]:
        vae.fit(data, epochs=2, progress=False)
    batches.fit((cells, ["old"] * 1000), epochs=1, progress=False)

    def without(gap: slice) -> list[np.ndarray]:
        copies = [walk.copy() for walk in walks]
        for walk in copies:
            walk[gap] = np.nan
        return copies

    gaps, ends = without(slice(5, 15)), without(slice(-10, None))
    jobs = {
        "a table: `sample`": (len(table), tables.sample),
        "`given` a level of a quarter of the rows": (len(table), lambda n: tables.sample(n, given={"c22": "b"})),
        "`given` a number": (len(table), lambda n: tables.sample(n, given={"n15": 1.0})),
        "`where` true of half": (len(table), lambda n: tables.sample(n, where=lambda rows: rows["n3"] > 0)),
        "`impute(draws=5)`": (len(table), lambda n: tables.impute(table[1 : n + 1], draws=5)),
        "`audit`": (2000, lambda n: audit(tables, table[: max(n, 50)], table[-max(n, 50) :])),
        "MNIST: `predict`": (2000, lambda n: classifier.predict(digits[:n])),
        "`loss`, with its backward pass": (256, lambda n: classifier.loss(digits[:n], labels[:n]).backward()),
        "counts: `extend`": (1000, lambda n: batches.extend((cells[:n], ["new"] * n), progress=False)),
        "series: `impute` of a gap of 10 steps": (len(walks), lambda n: steps.impute(gaps[:n])),
        "of the last 10": (len(walks), lambda n: steps.impute(ends[:n])),
        "the same with `draws=20`": (len(walks), lambda n: steps.impute(ends[:n], draws=20)),
        "`interpolate`": (64, lambda n: steps.interpolate(walks[0], walks[1], n + 2)),
        "tokens: `interpolate`": (64, lambda n: tokens.interpolate(texts[0], texts[1], n + 2)),
        "photographs: `interpolate`": (64, lambda n: images.interpolate(photos[0], photos[1], n + 2)),
        "`embed(short=True)`": (100, lambda n: images.embed(photos[:n], short=True)),
    }
    print("\n| call | ms for one row | rows | µs a row for those |\n|---|---|---|---|")
    for name, (many, work) in jobs.items():
        single = min(seconds(partial(work, 1)) for _ in range(2))
        print(
            f"| {name} | {1e3 * single:.0f} | {many:,} | {1e6 * seconds(partial(work, many)) / many:,.0f} |", flush=True
        )
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 250)))
    print(f"\nThe first anomaly on 250 columns takes {seconds(partial(VAE.from_data(wide).anomaly, wide[:1])):.1f} s")


def around() -> None:
    """What `VAEEstimator` and `compare` add to the calls that they make."""
    x, options = frame(2000), {"epochs": 5, "progress": False}
    VAE.from_data(x).fit(x, **options)  # so that lazy imports are not timed
    vae = VAE.from_data(x)
    fit, evaluate = seconds(lambda: VAE.from_data(x).fit(x, **options)), seconds(lambda: vae.evaluate(x, 5))
    estimator = VAEEstimator(epochs=5)
    print(f"\nfrom_data and fit: {fit:.2f} s; VAEEstimator.fit: {seconds(lambda: estimator.fit(x)):.2f} s")
    for rows in (x[:1], x):
        times = [min(seconds(partial(work, rows)) for _ in range(3)) for work in (vae.embed, estimator.transform)]
        print(f"{len(rows)} rows: embed {1e3 * times[0]:.1f} ms, transform {1e3 * times[1]:.1f} ms")
    taken = seconds(lambda: compare({"default": {}}, x, x, seeds=2, samples=5, **options))
    print(f"compare takes {taken / 2 / (fit + evaluate):.2f} times as long as its calls of fit and evaluate")


def steps() -> None:
    def step(prior: str, encoder: str) -> float:
        times = VAE(prior, encoder).fit(train.x[:12_800], epochs=4, batch_size=256, progress=False).seconds
        return 1000 * (times[-1] - times[0]) / 150

    # vamp with iaf is left out: it inverts the flow for each pair of a row and a pseudo-input, which is far slower.
    pairs = [
        *((prior, "diagonal") for prior in PRIORS if prior not in ("pyramid", "recurrent")),
        ("maf", "full"),
        ("maf", "iaf"),
    ]
    results = {pair: step(*pair) for pair in pairs}
    print("\n| prior | encoder | ms a step | times maf with diagonal |\n|---|---|---|---|")
    for (prior, encoder), ms in results.items():
        print(f"| {prior} | {encoder} | {ms:.1f} | {ms / results['maf', 'diagonal']:.2f} |")


def backends() -> None:
    """What replaying and compiling gain on each default model that can be recorded."""
    counts = scipy.sparse.csr_matrix(np.random.default_rng(0).poisson(0.1, (6400, 2000)))
    photos = torch.randint(256, (5000, 3, 32, 32), dtype=torch.uint8)
    print("\n| model | ms a plain step | replayed, times as fast | compiled |\n|---|---|---|---|")
    for name, vae, x, size in [
        ("MNIST, `maf`", VAE("maf"), train.x, 256),
        ("a table", VAE.from_data(frame(5000)), frame(5000), 128),
        ("counts", VAE.from_data(counts), counts, 128),
        ("photographs", VAE.from_data(photos, prior="pyramid"), photos, 32),
    ]:
        batch, contenders = vae.schema.to_tensor(x[:size]), {}
        for way in ("plain", "replayed", "compiled")[: 2 if x is photos else 3]:  # those take minutes to compile
            with mock.patch.object(plan, "CAPTURE_STEPS", math.inf if way == "plain" else 0):
                trainer = copy.deepcopy(vae).trainer(x, batch_size=size, compile=way == "compiled")
            contenders[way] = partial(milliseconds, trainer, batch)
        plain, *others = (statistics.median(times) for times in interleave(contenders, 5).values())
        print(f"| {name} | {plain:.1f} |", " | ".join(f"{plain / other:.2f}" for other in others), "|", flush=True)


def milliseconds(trainer: Trainer, batch: torch.Tensor) -> float:
    with trainer.stepping():
        trainer.step(batch)
        return 100 * seconds(lambda: [trainer.step(batch) for _ in range(10)])


def recording() -> None:
    """A small table is the worst case: its epochs are far shorter than the drawing of a chart."""
    x = frame(300)

    def run(folder: str | None) -> float:
        return seconds(lambda: VAE.from_data(x).fit(x, run_dir=folder, progress=False))

    with tempfile.TemporaryDirectory() as folder:
        _, recorded, plain = (run(place) for place in (f"{folder}/first", f"{folder}/second", None))
    print(f"\nA table of 300 rows takes {plain:.1f} s, and {recorded / plain:.2f} times that with run_dir")


def fresh(setup: str, work: str) -> tuple[float, float]:
    """The seconds that `work` takes in a new process, and that process's peak memory in MB, on Linux."""
    code = f"import time\n{setup}\nstart = time.perf_counter()\n{work}\n"
    code += "print(time.perf_counter() - start, open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    taken, peak = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout.split()
    return float(taken), float(peak) / 1024


def process() -> None:
    base = "import torch, pyro, zuko, numpy, safetensors.torch, tqdm"
    print(f"\nThe import adds {spread([fresh(base, 'import pyro_vae')[0] for _ in range(3)])} s")
    setup = "import torch\nfrom pyro_vae import *\n"
    for samples in (100, 5000):
        _, peak = fresh(setup + "vae, x = VAE('maf'), torch.zeros(200, 784)", f"vae.evaluate(x, {samples})")
        print(f"evaluate with {samples} draws peaks at {peak:.0f} MB")
    for rows in (100_000, 1_000_000):
        prepare = f"vae, x = VAE(decoder='gaussian', shape=50), torch.randn({rows}, 50)\n"
        prepare += "vae.fit(x[:999], epochs=20, progress=False)"  # so that lazy imports are not timed
        taken, peak = fresh(setup + prepare, "vae.fit(x, epochs=1, progress=False)")
        print(f"An epoch of {rows:,} rows takes {taken:.1f} s, and {peak - rows * 200 / 2**20:.0f} MB beyond the data")


header()
for part in args.parts:
    {job.__name__: job for job in (verbs, special, around, steps, backends, recording, process)}[part]()
