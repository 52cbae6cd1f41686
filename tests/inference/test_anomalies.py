"""What `anomaly` keeps between calls."""

import copy

import torch
from helpers import rows, tiny

from pyro_vae.inference.anomalies import Anomalies


def test_anomaly_draws_its_usual_rows_again_only_once_the_model_has_changed(monkeypatch):
    vae, x, calls, calibrate = tiny(), rows(), [], Anomalies._calibrate
    monkeypatch.setattr(Anomalies, "_calibrate", lambda self: calls.append(1) or calibrate(self))
    first = vae.anomaly(x)
    assert torch.equal(vae.anomaly(x), first) and len(calls) == 1
    vae.decoder.baseline.data += 1
    assert torch.equal(vae.anomaly(x), copy.deepcopy(vae).anomaly(x)) and not torch.equal(vae.anomaly(x), first)
