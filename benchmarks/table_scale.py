"""An epoch on a million rows by 30 columns: the peak memory of the whole process, on Linux, and the speed of samples.

It is a part of `tables.py`, in a process of its own so that the peers' imports do not count.
"""

import resource

import numpy as np
import pandas as pd
from common import seconds

from pyro_vae import VAE

rng, count = np.random.default_rng(0), 10**6
factors, frame = rng.normal(size=(count, 3)), pd.DataFrame()
for k in range(30):  # twenty numbers and ten categories that share three factors
    values = factors @ rng.normal(size=3) + rng.normal(size=count)
    codes = (values + 4).clip(0, 7).astype(int)
    frame[f"c{k}"] = np.exp(values / 2).round(k % 5) if k % 3 else pd.Categorical.from_codes(codes, list("abcdefgh"))

vae = VAE.from_data(frame)
took = seconds(lambda: vae.fit(frame, epochs=1, progress=False))
peak, size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, frame.memory_usage(deep=True).sum()
rate = 500_000 / seconds(lambda: vae.sample(500_000))
print(
    f"A million rows: {took:.0f} s, {peak / 1e9:.2f} GB for a frame of {size / 1e9:.2f}; {rate:,.0f} samples a second"
)
