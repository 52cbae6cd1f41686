"""The scikit-learn face."""

import numpy as np
import pytest
from helpers import python
from sample_data import people
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from pyro_vae.estimator import VAEEstimator


def test_scikit_learns_own_checks():
    results = check_estimator(VAEEstimator(epochs=1, samples=3), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


def test_in_a_pipeline_and_a_search():
    frame = people(300)
    x, y = frame.drop(columns="job"), frame.job == "clerk"
    pipeline = make_pipeline(VAEEstimator(epochs=15, random_state=0), LogisticRegression()).set_output(
        transform="pandas"
    )
    assert pipeline.fit(x, y).score(x, y) > 0.8
    search = GridSearchCV(VAEEstimator(epochs=8, samples=4, random_state=0), {"lr": [1e-9, 0.01]}, cv=2).fit(x)
    assert search.best_params_ == {"lr": 0.01}
    best = search.best_estimator_
    assert best.sample(5).dtypes.equals(x.dtypes) and best.inverse_transform(best.transform(x)).shape == x.shape


@pytest.mark.parametrize("encoder", ["diagonal", "full", "iaf"])
def test_a_score_is_the_likelihood_wherever_the_row_stands(encoder):
    x = np.random.default_rng(0).normal(size=(40, 2))
    estimator = VAEEstimator(encoder=encoder, epochs=20, samples=4000, random_state=0).fit(x)
    scores = estimator.score_samples(x[:8])
    assert np.allclose(scores[5:6], estimator.score_samples(x[5:6]), atol=1e-8)
    assert np.allclose(scores, estimator.vae_.log_prob(x[:8], 4000), atol=0.3)


def test_the_rest_of_the_library_needs_no_frames_and_no_scikit_learn():
    script = "import sys, pyro_vae; print({'sklearn', 'pandas', 'polars', 'pyarrow'} & sys.modules.keys())"
    assert python("-c", script).stdout.strip() == "set()"


@pytest.mark.parametrize("numbers", [[], ["wage"]])
def test_it_follows_a_one_hot_encoder(numbers):
    columns = [(OneHotEncoder(), ["job"]), (StandardScaler(), numbers)]
    found = []
    for threshold in (1, 0):  # sparse, then dense
        steps = make_column_transformer(*columns, sparse_threshold=threshold), VAEEstimator(epochs=2, random_state=0)
        found.append(make_pipeline(*steps).fit_transform(people(200)))
    assert np.allclose(*found)
