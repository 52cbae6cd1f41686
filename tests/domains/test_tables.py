"""Frames in and frames out, and the `table` decoder."""

import copy
import io
import math
from dataclasses import replace
from datetime import date
from functools import partial

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyro
import pytest
import torch
from helpers import ENCODERS, PRIORS, SMALL, fit, repeatably, same_weights, shake, stop_at, torchrun
from pyro.infer import SVI, Predictive, Trace_ELBO
from sample_data import every_kind, people
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

from pyro_vae import VAE, compare, export, plot
from pyro_vae.domains.tables.decoder.findings import Findings
from pyro_vae.domains.tables.decoder.measuring import find_spacing


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    vae = VAE.from_data(people())
    vae.fit(people(), progress=False)
    return vae


@pytest.fixture(scope="module")
def many(trained):
    return repeatably(trained.sample, 200_000)


def dtypes(frame, but=None):
    return {
        name: frame[name].type if isinstance(frame, pa.Table) else frame[name].dtype
        for name in every_kind()
        if name != but
    }


def test_samples_are_valid(trained):
    real, drawn = people(), repeatably(trained.sample, 20_000)
    assert drawn.dtypes.equals(real.dtypes) and set(drawn.job) == set(real.job) and set(drawn.zip) == set(real.zip)
    assert (drawn.wage == drawn.wage.round(2)).all() and (drawn.hours % 1 == 0).all()
    assert drawn.wage.between(real.wage.min(), real.wage.max()).all() and drawn.bonus.min() == 0
    for share in (lambda f: f.bonus == 0, lambda f: f.hours == 45, lambda f: f.height.isna()):
        assert share(drawn).mean() == pytest.approx(share(real).mean(), abs=0.025)
    assert drawn.bonus.mean() == pytest.approx(real.bonus.mean(), rel=0.15) and not drawn.wage.isna().any()
    assert (drawn.job == "poet").mean() == pytest.approx((real.job == "poet").mean(), rel=0.4)
    assert (drawn.state.str[1] == drawn.zip.str[3]).mean() > 0.995
    assert np.isclose(drawn.total, drawn.wage + drawn.bonus).mean() > 0.995


def test_given_columns_steer_the_others(trained):
    pilots = repeatably(trained.sample, 2000, given={"job": "pilot", "bonus": 0})
    assert set(pilots.job) == {"pilot"} and set(pilots.bonus) == {0}
    assert pilots.wage.median() == pytest.approx(math.exp(5), rel=0.1) and 0.2 < pilots.height.isna().mean() < 0.4
    mixed = repeatably(trained.sample, 400, given={"wage": [20.0, 150.0] * 200})  # a later column steers an earlier one
    assert (mixed.job == ["clerk", "pilot"] * 200).mean() > 0.9
    for given, cause in [({"job": "vet"}, "'job'.*'vet'"), ({"pay": 1}, "'pay'"), ({"wage": [1, 2]}, "2 values")]:
        with pytest.raises(ValueError, match=cause):
            trained.sample(3, given=given)


@pytest.mark.parametrize(
    "given",
    [{"hours": 45}, {"height": None}, {"state": "s2", "job": "cook"}, {"total": 20.0}, {"zip": "00025", "bonus": 0}],
    ids=str,
)
def test_given_agrees_with_filtering(trained, many, given):
    def matches(rows, slack=0):
        tests = [
            rows[c].isna() if v is None else (rows[c] - v).abs() <= slack if c == "total" else rows[c] == v
            for c, v in given.items()
        ]
        return np.all(tests, 0)

    def features(rows):
        rules = {"adds": np.isclose(rows.total, rows.wage + rows.bonus), "lies": rows.state.str[1] == rows.zip.str[3]}
        rows = rows.assign(wage=np.log(rows.wage), bonus=rows.bonus == 0, hole=rows.height.isna(), **rules).fillna(
            {"height": 0}
        )
        return pd.get_dummies(rows.drop(columns=["total", "zip"]), columns=["job", "state"]).astype(float)

    drawn, filtered = repeatably(trained.sample, 2000, given=given), many[matches(many, 0.2)]
    assert matches(drawn).all() and len(filtered) > 300 and drawn.dtypes.equals(many.dtypes)
    both = features(pd.concat([drawn, filtered]))
    error = both.std() * math.sqrt(1 / len(drawn) + 1 / len(filtered))
    assert ((both[:2000].mean() - both[2000:].mean()).abs() <= 4.5 * error + 0.003).all()


def test_each_row_has_its_own_given(trained, many):
    hours = np.tile([45, 22], 500)
    drawn = repeatably(trained.sample, 1000, given={"hours": hours, "bonus": 0})
    for value in (45, 22):
        expected = (many.job == "clerk")[(many.hours == value) & (many.bonus == 0)].mean()
        assert (drawn.job == "clerk")[hours == value].mean() == pytest.approx(expected, abs=0.06)
    real = people(300, seed=1).query("15 < total < 150")
    drawn = repeatably(trained.sample, len(real), given={"total": real.total})
    assert (
        drawn.total.tolist() == real.total.tolist() and np.isclose(drawn.total, drawn.wage + drawn.bonus).mean() > 0.98
    )
    for given, cause in [({"hours": 1000}, "does not draw"), ({"wage": None}, "'wage' has no holes")]:
        with pytest.raises(ValueError, match=cause):
            trained.sample(3, given=given)


def test_where_agrees_with_filtering(trained, many):
    drawn = repeatably(trained.sample, 1000, where=lambda rows: rows.height > 180)
    assert len(drawn) == 1000 and (drawn.height > 180).all() and drawn.index.equals(pd.RangeIndex(1000))
    assert drawn.hours.mean() == pytest.approx(many.hours[many.height > 180].mean(), abs=1)
    jobs = ["pilot", "clerk"] * 20
    both = trained.sample(40, given={"job": jobs}, where=lambda rows: rows.bonus.astype("Float64") > 0)
    assert both.job.tolist() == jobs and (both.bonus > 0).all()
    with pytest.raises(ValueError, match="True or False for each"):
        trained.sample(3, where=lambda rows: rows.wage)


def test_imputing_after_complete_rows(trained):
    truth = people(600, seed=1)
    holed = truth.mask(np.random.default_rng(0).random(truth.shape) < 0.2)
    filled, copies = trained.impute(holed), repeatably(trained.impute, holed, draws=39)
    for result in (filled, copies[0]):
        assert not result.isna().any().any() and result.dtypes.equals(holed.dtypes)
        pd.testing.assert_frame_equal(result.mask(holed.isna()), holed)
    lost = holed.job.isna() & holed.wage.notna()
    assert (filled.job == truth.job)[lost].mean() > 0.9
    lost = holed.height.isna() & truth.height.notna()
    assert (filled.height - truth.height)[lost].std() < 3.5  # 3 is the least possible, and the mean gives 5.1
    low, high = np.quantile([copy.height[lost] for copy in copies], [0.05, 0.95], 0, method="weibull")
    assert 0.8 < truth.height[lost].between(low, high).mean() < 0.98
    assert trained.impute(holed.iloc[0]).shape == (1, 8)


def test_the_embedding_is_informative(trained):
    train, test = people(), people(500, seed=1)
    neighbours = KNeighborsClassifier().fit(trained.embed(train), train.job)
    assert neighbours.score(trained.embed(test), test.job) > 0.9 and trained.evaluate(test, 2).kl > 1
    rebuilt = trained.reconstruct(test[test.columns[::-1]])
    assert rebuilt.index.equals(test.index) and list(rebuilt) == list(test)[::-1]
    assert (rebuilt.job == test.job).mean() > 0.85


def test_odd_values_are_finite_and_very_unlikely(trained):
    usual = people(50, seed=1)
    scores = repeatably(trained.log_prob, usual, 10)
    for change in ({"job": "vet"}, {"zip": "99999"}, {"hours": 1e9}, {"wage": -1e30}):
        odd = repeatably(trained.log_prob, usual.assign(**change), 10)
        assert odd.isfinite().all() and (odd < scores - 10).all()
    with pytest.raises(ValueError, match=r"'job'.*new to the model"):
        fit(trained, usual.assign(job="vet"))


def test_anomalies_point_at_the_cell(trained):
    rows = people(400, seed=1)
    odd = np.arange(400) < 40
    rows["hours"] = rows.hours.mask(odd, np.where(rows.job == "clerk", 45, 22))  # usual, but not for the job
    scores, cells = trained.anomaly(rows), trained.anomaly(rows, cells=True)
    assert torch.equal(scores, trained.anomaly(rows)) and cells[:, 7].isnan().tolist() == rows.height.isna().tolist()
    torch.testing.assert_close(scores[5:9], trained.anomaly(rows[5:9]), atol=1e-3, rtol=1e-3)
    assert roc_auc_score(odd, scores) > 0.85 and (cells.nan_to_num(-9).argmax(1)[odd] == 6).float().mean() > 0.7
    clean = people(400, seed=2)
    holed = clean.mask((np.random.default_rng(0).random(clean.shape) < 0.4) & (np.arange(400) < 200)[:, None])
    assert 0.35 < roc_auc_score(np.arange(400) < 200, trained.anomaly(holed)) < 0.65


@pytest.mark.parametrize("decoder", ["table", "gaussian"])
def test_units_shift_the_likelihood_and_leave_anomalies_alone(decoder):
    x = torch.randn(200, 1, dtype=torch.float64) + torch.randn(200, 3, dtype=torch.float64)
    results = []
    for rows in (x, x * torch.tensor([1e6, 1, 1e-3]) + torch.tensor([0, 1e7, 0])):
        vae = repeatably(VAE.from_data, rows, decoder=decoder, prior="normal")
        repeatably(fit, vae, rows)
        results.append((repeatably(vae.log_prob, rows, 3), vae.anomaly(rows)))
    torch.testing.assert_close((results[0][0] - math.log(1e3), results[0][1]), results[1], atol=0.02, rtol=0.01)


@pytest.mark.parametrize("chained", [True, False])
def test_the_density_sums_to_one_and_draws_follow_it(chained):
    rng = np.random.default_rng(0)
    count = np.where(rng.random(900) < 0.3, 0, rng.integers(30, size=900))
    frame = pd.DataFrame(
        {
            "many": [f"v{k}" for k in count // 2 + rng.integers(5, size=900)],
            "count": count,
            "copy": np.where(rng.random(900) < 0.5, count, rng.integers(30, size=900)),
            "flag": pd.array(rng.choice([True, False, None], 900), "boolean"),
        }
    )
    layout = replace(VAE.from_data(frame).schema.layout, rules=Findings())  # which would limit only the draws
    vae = VAE.from_data(frame, decoder=("table", {"chained": chained}), layout=layout).initialize(frame)
    rows = shake(vae.decoder, 0.03).eval()(torch.randn(vae.latent))
    numbers = torch.arange(-8.0, 38)
    values = (
        torch.arange(float(len(vae.schema.layout.columns[0].levels))),
        numbers,
        numbers,
        torch.tensor([0, 1, math.nan]),
    )
    every = torch.cartesian_prod(*values)
    with torch.no_grad():
        mass = torch.cat([rows.log_prob(piece).exp() for piece in every.split(4096)])
    assert mass.sum() == pytest.approx(1, abs=2e-3)
    drawn, mass, inside = rows.sample((40_000,)), mass.reshape(list(map(len, values))), (numbers >= 0) & (numbers < 30)
    for axis, kept in ((1, inside[:, None, None]), (2, inside[:, None])):  # each in turn is drawn within its range
        later = tuple(range(axis, 4))
        mass = mass * kept * mass.sum(later, keepdim=True) / (mass * kept).sum(later, keepdim=True).clamp(min=1e-30)
    events = [lambda x: x[:, 1] == x[:, 2], lambda x: x[:, 3].isnan(), lambda x: x[:, 0] < 5, lambda x: x[:, 2] > 20]
    for event in events:
        assert event(drawn).double().mean() == pytest.approx(float(mass.flatten()[event(every)].sum()), abs=0.01)


def test_a_real_column_integrates_to_one():
    x = torch.randn(500, 1, dtype=torch.float64).exp()
    vae = VAE.from_data(x).initialize(x)
    points = torch.linspace(-12, 12, 100_001, dtype=torch.float64).sinh() / 10
    with torch.no_grad():
        density = shake(vae.decoder, 0.03).eval()(torch.zeros(1)).log_prob(points[:, None]).exp()
    assert torch.trapezoid(density.double(), points) == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize(
    ("values", "step"),
    [
        ([0.1, 0.3, 1.25], 0.05),
        (np.float32([0.1, 0.3, 77.7]), 0.2),
        ([1e4, 3e4, 8e4], 1e4),
        (np.arange(9) / 3, 1 / 3),
        (1.7e9 + np.array([0, 0.001, 5.5]), 0.001),
        ([1e-9, 3e-9, 4e-9], 1e-9),
        (np.sort(np.random.default_rng(0).random(50)), None),
        (np.sort(np.random.default_rng(0).random(50, np.float32)), None),
    ],
)
def test_a_columns_grid(values, step):
    grid = find_spacing(np.asarray(values, float))
    assert grid.exists == (step is not None) and (step is None or grid.step == pytest.approx(step))


LIBRARIES = {
    "pandas": lambda frame: frame,
    "arrow-backed": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda frame: pl.from_pandas(frame).cast({"grade": pl.Enum(["low", "mid", "high"])}),
    "pyarrow": lambda frame: pa.table(frame).replace_schema_metadata(),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_kind_of_column_comes_back_as_it_went_in(library, tmp_path):
    frame = LIBRARIES[library](every_kind())
    vae = VAE.from_data(frame)
    kinds = "real real integer integer category category category category datetime datetime duration datetime real"
    assert [column.kind for column in vae.schema.layout.columns] == [*kinds.split(), "datetime", "real", "empty"]
    assert "Europe/Paris" in repr(vae.schema) and "3 levels" in repr(vae.schema)
    x = vae.schema.to_tensor(frame)
    torch.testing.assert_close(x, vae.schema.to_tensor(every_kind()), equal_nan=True, rtol=0, atol=0)
    again = vae.schema.restore(x)
    assert all(
        pl.DataFrame(again)[name].to_list() == column.to_list()
        for name, column in pl.DataFrame(frame).to_dict().items()
    )

    fit(vae, frame)
    vae = VAE.load(vae.save(tmp_path / "model"))
    results = [vae.sample(300), vae.sample(0), vae.generate(2), vae.reconstruct(frame), vae.impute(frame)]
    for result in [*results, vae.interpolate(frame[:1], frame[1:2]), vae.decode(vae.embed(frame))]:
        assert type(result) is type(frame)
        assert dtypes(result, "grade") == dtypes(frame, "grade")
    assert dtypes(results[4]) == dtypes(frame)  # only impute keeps the unused level
    drawn = pl.DataFrame(results[0])
    assert set(drawn["constant"]) == {7.5} and drawn["empty"].fill_nan(None).null_count() == 300
    assert (
        set(drawn["day"].dt.hour()) == {0}
        and "mid" not in set(drawn["grade"])
        and drawn["date"].min() > date(2023, 12, 31)
    )
    filled = vae.schema.to_tensor(results[-1])  # "maybe" has a hole wherever "nullable" is 0
    assert filled.isnan().sum() == filled[:, vae.columns.index("maybe")].isnan().sum() == (filled[:, 3] == 0).sum()


def test_odd_names_and_ignored_columns(tmp_path):
    base = people(80)
    frame = base[["wage", "job", "hours", "bonus"]].set_axis([0, ("a", 1), "x", "x"], axis=1)
    frame["band"] = pd.cut(base.wage, [0, 30, 1000])
    frame["id"] = pd.array([2**60 + k for k in range(80)], "Int64")
    frame["late"] = pd.array([None, *(2**60 + 1 + k % 3 * 1024 for k in range(79))], "Int64")
    vae = VAE.from_data(frame, types={"id": "ignore"})
    fit(vae, frame)
    vae = VAE.load(vae.save(tmp_path / "model"))
    assert vae.sample(9).dtypes.equals(frame.drop(columns="id").dtypes)
    pd.testing.assert_frame_equal(vae.impute(frame)[1:], frame[1:])
    assert torch.equal(vae.embed(frame.drop(columns="id")), vae.embed(frame))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (lambda k: f"u{k}", "ID or free text.*'ignore'"),
        (lambda k: k + 1, "number the rows.*'ignore'"),
        (lambda k: "?" if k == 5 else str(k % 30), r"numbers as text.*'\?'"),
        (lambda k: f"{k % 30},5", "numbers as text"),
        (lambda k: f"${k % 4}.00", "numbers as text"),
        (lambda k: f"{k % 9 + 1}/02/2024", "dates as text"),
        (lambda k: "n/a" if k == 5 else f"2024-01-0{k % 9 + 1}", "'n/a'"),
        (lambda k: ["yes", "Yes ", "no"][k % 3], "both 'yes' and 'Yes '"),
        (lambda k: "no." if k == 5 else ["yes", "no"][k % 2], r"both 'no' and 'no\.'"),
        (lambda k: f"{k % 40}.5 kg", "with a unit"),
        (lambda k: "Total" if k == 199 else "ab"[k % 2], "add up the others"),
        (lambda k: [k], "holds a list"),
        (lambda k: math.inf if k == 5 else k / 2, "infinity"),
    ],
)
def test_a_doubtful_column_is_named(values, cause):
    frame = pd.DataFrame({"fine": np.arange(200) % 3, "it": list(map(values, range(200)))})
    with pytest.raises(ValueError, match=f"column 'it'.*{cause}"):
        VAE.from_data(frame)
    assert VAE.from_data(frame, types={"it": "ignore"}).columns == ["fine"]


def test_types_override_the_guess():
    frame = pd.DataFrame({"zip": [10115, 75001] * 20, "n": ["1", "22"] * 20, "x": [1, 2, 3, 5] * 10})
    vae = VAE.from_data(frame, types={"zip": "category", "n": "integer"})
    assert vae.schema.layout.offers()["categories"] == (2, 0, 0) and vae.schema.to_tensor(frame)[1].tolist() == [
        1,
        22,
        2,
    ]
    assert set(vae.initialize(frame).sample(99).zip) == {10115, 75001}
    array = frame.astype(float).to_numpy()
    assert set(VAE.from_data(array, types={0: "category"}).initialize(array).sample(99)[:, 0].tolist()) == {
        10115,
        75001,
    }
    for types, cause in [({"zap": "real"}, "zap"), ({"zip": "text"}, "must be one of")]:
        with pytest.raises(ValueError, match=cause):
            VAE.from_data(frame, types=types)


def test_a_spreadsheets_leftovers_give_the_same_model():
    text = people(100).drop(columns="zip").to_csv(index=False, lineterminator="\n")
    weights = []
    for variant in (
        text,
        text + ",,,,,,\n" * 3,
        text.replace("\n", ",\n"),
        text.replace(",c", ", c").replace(",p", ", p"),
    ):
        frame = pd.read_csv(io.StringIO(variant))
        weights.append(repeatably(VAE.from_data, frame))
        repeatably(fit, weights[-1], frame)
    assert all(same_weights(weights[0], other) for other in weights[1:])
    with pytest.raises(ValueError, match="sep"):
        VAE.from_data(pd.read_csv(io.StringIO(text.replace(",", ";"))))


def test_thousands_of_levels():
    codes = np.random.default_rng(0).integers(3000, size=9000)
    frame = pd.DataFrame({"city": [f"c{code // 10}" for code in codes], "shop": [f"s{code}" for code in codes]})
    vae = VAE.from_data(frame)
    fit(vae, frame, epochs=1)
    drawn = vae.sample(3000)
    assert sum(weight.numel() for weight in vae.parameters()) < 10**6 and drawn.shop.nunique() > 1200
    assert (drawn.shop.str[1:].astype(int) // 10 == drawn.city.str[1:].astype(int)).mean() > 0.99


@pytest.mark.parametrize(
    "parts", [{"prior": name} for name in PRIORS] + [{"encoder": name} for name in ENCODERS], ids=str
)
def test_with_any_prior_and_encoder(parts):
    frame = people(60)
    vae = VAE.from_data(frame, classes=2, **{kind: (name, SMALL.get(name, {})) for kind, name in parts.items()})
    data = frame, np.arange(60) % 2
    fit(vae, data)
    assert vae.log_prob(data, 2).isfinite().all() and vae.anomaly(data).isfinite().all()
    assert vae.sample(3, 1, given={"job": "cook"}).shape == (3, 8) and vae.impute(data).index.equals(frame.index)


def test_runs_plots_and_export(tmp_path):
    frame = people(100)
    whole, halted, resumed = (repeatably(VAE.from_data, frame) for _ in range(3))
    repeatably(fit, whole, frame, epochs=4, val=0.1)
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, halted, frame, epochs=4, val=0.1, run_dir=tmp_path, callbacks=stop_at(2))
    fit(resumed, frame, epochs=4, val=0.1, run_dir=tmp_path, resume=True)
    assert same_weights(whole, resumed) and (tmp_path / "marginals.png").exists()
    panels = {axes.get_title(): axes for axes in plot.marginals(whole, frame).figure.axes}
    assert "clerk" in [label.get_text() for label in panels["job"].get_xticklabels()]
    for picture in (plot.latent(whole, (frame, frame.job)), plot.reconstructions(whole, frame)):
        assert picture.encode().startswith(b"\x89PNG")
    assert export.onnx(whole, tmp_path / "encoder.onnx", "encoder").exists()
    z, session = whole.embed(frame), onnxruntime.InferenceSession(export.onnx(whole, tmp_path / "decoder.onnx"))
    (found,) = session.run(None, {"input": z.numpy()})
    assert np.isclose(found, whole.schema.to_tensor(whole.decode(z)), rtol=1e-4).mean() > 0.995  # some round otherwise
    assert export.explorer(whole, tmp_path / "page.html", frame).exists()
    result = compare({"a": {}, "b": {"prior": "normal"}}, frame, frame, seeds=1, samples=2, epochs=1, progress=False)
    assert math.isfinite(result.reports["b"][0].elbo)


def test_two_processes(tmp_path):
    (tmp_path / "train.py").write_text(
        "from helpers import *\nfrom sample_data import people\n"
        "vae = VAE.from_data(people(90))\nfit(vae, people(90))\nvae.save(os.environ['RANK'])\n"
    )
    torchrun("train.py", cwd=tmp_path)
    assert same_weights(VAE.load(tmp_path / "0"), VAE.load(tmp_path / "1"))


def test_the_training_loss_is_the_elbo(trained):
    vae = copy.deepcopy(trained)
    for module in vae.modules():
        module.dropout = 0
    history = fit(vae, people(), epochs=5, lr=1e-9, warmup=0)
    assert np.mean(history.train_loss) == pytest.approx(-vae.evaluate(people(), 2).elbo, abs=0.15)
    assert np.mean(history.own_losses["decoder"]) > np.mean(history.train_loss) - np.mean(history.kl) + 0.5
    assert math.isfinite(sum(fit(VAE.from_data(people(2)), people(2), epochs=20).train_loss))


@pytest.mark.parametrize("fitted_before", [False, True])
def test_after_stock_svi_a_verb_is_right_or_refuses(fitted_before, tmp_path):
    frame = people(200)
    vae = VAE.from_data(frame, decoder=("table", SMALL["table"]))
    if fitted_before:
        fit(vae, frame)
    x = vae.schema.to_tensor(frame)
    Predictive(vae.model, num_samples=1)(x)
    assert len(vae.generate(2)) == 2  # a look changes nothing
    SVI(vae.model, vae.guide, pyro.optim.Adam({}), Trace_ELBO()).step(x)
    for model in (vae, VAE.load(vae.save(tmp_path / "model"))):
        assert math.isfinite(model.evaluate(frame, 2).elbo) and len(model.sample(3, given={"job": "cook"})) == 3
        for verb, call in {
            "impute": partial(model.impute, frame),
            "anomaly": partial(model.anomaly, frame),
            "reconstruct": partial(model.reconstruct, frame),
            "generate": partial(model.generate, 2),
            "graph": partial(export.onnx, model, tmp_path / "graph"),
        }.items():
            with pytest.raises(ValueError, match=f"{verb}.*stock SVI"):
                call()
        fit(model, frame)
        assert not model.impute(frame).isna().any(axis=None)
