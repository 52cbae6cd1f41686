"""Each verb on one row and on many, each part's step, recording, scaling, memory and the import."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from common import header, seconds, spread

from pyro_vae import VAE, History, datasets
from pyro_vae.registry import PRIORS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["verbs", "steps", "recording", "process"])
parser.add_argument("--rows", type=int, default=100_000)
args = parser.parse_args()
train, test = datasets.mnist()


def verbs() -> None:
    digits = train.x[torch.arange(args.rows) % len(train)]
    table = torch.randn(args.rows, 47, dtype=torch.float64)
    holed = table.masked_fill(torch.rand_like(table) < 0.1, torch.nan)
    cases = {prior: (VAE(prior), digits) for prior in PRIORS}
    cases |= {f"net {net}": (VAE(net=net), digits) for net in ("mlp", "conv")}
    cases |= {f"encoder {encoder}": (VAE(encoder=encoder), digits) for encoder in ("full", "iaf")}
    cases["table of 47"] = VAE("maf", decoder="gaussian", shape=47, missing=True), holed
    cases["3×45×37 images"] = (
        VAE(decoder="continuous_bernoulli", shape=(3, 45, 37)),
        torch.rand(1, 3, 45, 37).expand(args.rows // 10, -1, -1, -1),
    )
    print(f"ms for one row / µs a row for {args.rows:,} (a tenth of that for the last); one draw a row\n")
    print("| model | embed | reconstruct | generate | log_prob | impute | save, ms | load, ms |\n" + "|---" * 8 + "|")
    for name, (vae, x) in cases.items():
        works = [vae.embed, vae.reconstruct, lambda x, vae=vae: vae.generate(len(x)), partial(vae.log_prob, samples=1)]
        works += [partial(vae.impute, samples=1)] if vae.missing else []
        cells = [
            f"{1e3 * min(seconds(partial(work, x[:1])) for _ in range(5)):.1f} / "
            f"{1e6 * seconds(partial(work, x)) / len(x):.1f}"
            for work in works
        ]
        with tempfile.TemporaryDirectory() as folder:
            files = [f"{1e3 * seconds(partial(work, Path(folder, 'model'))):.0f}" for work in (vae.save, VAE.load)]
        print("|", " | ".join([name, *cells, *[""] * (5 - len(cells)), *files]), "|", flush=True)


def steps() -> None:
    def step(prior: str, encoder: str) -> float:
        times = VAE(prior, encoder).fit(train.x[:12_800], epochs=4, batch_size=256, progress=False).seconds
        return 1000 * (times[-1] - times[0]) / 150

    # vamp with iaf is left out: it inverts the flow for each pair of a row and a pseudo-input, which is far slower.
    pairs = [*((prior, "diagonal") for prior in PRIORS), ("maf", "full"), ("maf", "iaf"), ("vamp", "full")]
    results = {pair: step(*pair) for pair in pairs}
    print("\n| prior | encoder | ms a step | times maf with diagonal |\n|---|---|---|---|")
    for (prior, encoder), ms in results.items():
        print(f"| {prior} | {encoder} | {ms:.1f} | {ms / results['maf', 'diagonal']:.2f} |")


def recording() -> None:
    """An epoch is recorded between its entry in `history.seconds` and the callbacks."""
    vae, gaps = VAE("maf"), []

    def note(vae: VAE, history: History) -> None:
        gaps.append(time.perf_counter() - start - history.seconds[-1])

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        history = vae.fit(train, test, run_dir=folder, callbacks=[note], progress=False)
        total = time.perf_counter() - start
    cost = sum(gaps[:-1]) + total - history.seconds[-1]
    print(f"\nThe default run takes {total:.0f} s, of which recording is {cost:.1f} s: {cost / total:.1%}")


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
    {"verbs": verbs, "steps": steps, "recording": recording, "process": process}[part]()
