"""Working in pieces."""

import pytest
import torch
from helpers import OwnEncoder, fit, rows, tiny
from torch.testing import assert_close

from pyro_vae.inference.tracer import Tracer


class Cramped(OwnEncoder):
    """Runs out of memory above some number of rows."""

    room = 1000

    def forward(self, x):
        if len(x) > self.room:
            raise torch.OutOfMemoryError
        return super().forward(x)


def test_verbs_go_on_in_smaller_pieces_after_running_out_of_memory():
    vae, data = tiny(encoder=Cramped()), rows(100)
    expected = vae.embed(data), vae.reconstruct(data), vae.evaluate(data, 300)
    vae.encoder.room = 30
    assert_close((vae.embed(data), vae.reconstruct(data)), expected[:2])
    report = vae.evaluate(data, 300)
    assert report.rows == 100 and report.bits_per_dim == pytest.approx(expected[2].bits_per_dim, rel=0.02)
    assert fit(vae, data, val=data, batch_size=20).val_loss[-1] > 0
    tracer = Tracer(vae)
    vae.encoder.room = 0
    with pytest.raises(torch.OutOfMemoryError):
        list(tracer.on_device(tracer.open(data).head(9), tracer.embed))
