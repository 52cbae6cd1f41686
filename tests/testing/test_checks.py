"""The checks for parts."""

import numpy as np
import pytest
import torch
import zuko
from helpers import DECODERS, ENCODERS, PRIORS, SMALL, OwnDecoder, OwnEncoder, Student
from torch import nn
from torch.distributions import Independent, MultivariateNormal, Normal

from pyro_vae import testing


@pytest.mark.parametrize("latent", [1, 3])
@pytest.mark.parametrize("name", list(PRIORS))
def test_priors_pass_the_check(name, latent):
    testing.check_prior((name, SMALL.get(name, {})), latent)


@pytest.mark.parametrize("latent", [1, 3])
@pytest.mark.parametrize("name", list(ENCODERS))
def test_encoders_pass_the_check(name, latent):
    testing.check_encoder(name, latent=latent)


@pytest.mark.parametrize("name", list(DECODERS))
def test_decoders_pass_the_check(name):
    testing.check_decoder(name)


def test_sound_parts_of_users_pass_the_check():
    testing.check_prior(Student)
    testing.check_prior(Student(16))
    testing.check_prior(zuko.flows.NSF(2))
    testing.check_prior(zuko.flows.MAF(16))
    testing.check_prior(zuko.mixtures.GMM)
    testing.check_encoder(OwnEncoder)
    testing.check_decoder(OwnDecoder(2, (784,)), shape=(784,))


class Doubled(Independent):
    def log_prob(self, value):
        return super().log_prob(value) + 0.2


class Shifted(Independent):
    def sample(self, shape=()):
        return super().sample(shape) + 0.2


class Uncorrelated(MultivariateNormal):
    def sample(self, shape=()):
        return torch.randn(*shape, 2)


class Faulty(nn.Module):
    def __init__(self, latent, make):
        super().__init__()
        self.loc, self.make, self.forgotten = nn.Parameter(torch.zeros(latent)), make, torch.rand(())

    def forward(self):
        return self.make(self)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda p: Doubled(Normal(p.loc, 1.0), 1), "not normalised"),
        (lambda p: Shifted(Normal(p.loc, 1.0), 1), "draws do not follow"),
        (lambda p: Uncorrelated(0 * p.loc, torch.tensor([[1, 0.7], [0.7, 1]])), "draws do not follow"),
        (lambda p: Normal(p.loc, 1.0), "event shape"),
        (lambda p: Independent(Normal(p.loc + (0 * p.loc).sqrt(), 1.0), 1), "gradients"),
        (lambda p: Independent(Normal(p.loc, torch.ones(2)), 1), r"follow \.to"),
        (lambda p: Independent(Normal(p.loc + float(p.forgotten), 1.0), 1), "reloading"),
    ],
)
def test_the_check_names_each_fault(make, complaint):
    with pytest.raises(AssertionError, match=complaint):
        testing.check_prior((Faulty, {"make": make}))


def test_the_check_rejects_the_circular_flow():
    with pytest.raises(AssertionError, match="not normalised"):
        testing.check_prior(zuko.flows.NCSF)


@pytest.mark.parametrize("examples", [None, np.array([[0, 9, 4], [2, 2, 7]])])
def test_an_encoder_of_codes_passes_the_check(examples):
    class Embedding(nn.Module):
        def __init__(self, shape, latent):
            super().__init__()
            self.vectors = nn.Embedding(10, latent)

        def forward(self, x):
            assert examples is None or x.shape[-1] == 3
            return Independent(Normal(self.vectors(x.long()).mean(-2), x.new_ones(())), 1)

    testing.check_encoder(Embedding, rows=examples)
