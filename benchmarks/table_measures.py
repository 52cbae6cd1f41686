"""The measures and the peers of `tables.py`."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor, IsolationForest
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors
from xgboost import XGBClassifier, XGBRegressor


def texts(frame):
    return [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]


def one_hot(*frames):
    """Each frame as an array, with the same columns."""
    joined = pd.get_dummies(pd.concat(frames, ignore_index=True)).to_numpy(float)
    return np.split(joined, np.cumsum([len(frame) for frame in frames])[:-1])


def standardised(train, test):
    """Both one-hot, in the units of `train`, with its means in the holes."""
    x, x_test = one_hot(train, test)
    mean, spread = np.nanmean(x, 0), np.nanstd(x, 0)
    return [np.nan_to_num((rows - mean) / np.where(spread > 0, spread, 1)) for rows in (x, x_test)]


def slope(frame):
    """That of y on x, given w, by least squares, and its variance."""
    design = np.c_[frame.x, frame.w, np.ones(len(frame))]
    weights, squares = np.linalg.lstsq(design, frame.y)[:2]
    return weights[0], squares[0] / (len(frame) - 3) * np.linalg.inv(design.T @ design)[0, 0]


def detection(real, synthetic):
    """1 − (2·AUC − 1) of a default XGBoost classifier between the two, by three-fold cross-validation."""
    labels = np.repeat([0, 1], [len(real), len(synthetic)])
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    scores = cross_val_score(
        XGBClassifier(), np.concatenate(one_hot(real, synthetic)), labels, cv=folds, scoring="roc_auc"
    )
    return min(1.0, 2 - 2 * scores.mean())


def closer_to_training(train, other, synthetic):
    """The share of synthetic rows that are nearer to a training row than to one of the other half. Ties count half.

    The distance is L1, with numbers divided by their range and categories one-hot.
    """
    import torch

    arrays = one_hot(train, other, synthetic[:5000])
    span = (np.nanmax(arrays[0], 0) - np.nanmin(arrays[0], 0)).clip(min=1e-12)
    span[span == 1e-12] = 1
    *halves, drawn = (torch.tensor(np.nan_to_num(array / span, nan=-1), dtype=torch.float32) for array in arrays)
    near, far = (torch.cat([torch.cdist(part, half, p=1).amin(1) for part in drawn.split(500)]) for half in halves)
    return float(((far - near).sign().mean() + 1) / 2)


def usefulness(train, test, target):
    """How well XGBoost trained on `train` predicts a column of `test`: accuracy for a category, R² for a number."""
    train, test = train.dropna(subset=target), test.dropna(subset=target)
    x, x_test = one_hot(train.drop(columns=target), test.drop(columns=target))
    if target not in texts(train):
        model = XGBRegressor(max_depth=3, learning_rate=0.05).fit(x, train[target])
        return r2_score(test[target], model.predict(x_test))
    codes, names = pd.factorize(train[target])
    return float((names[XGBClassifier().fit(x, codes).predict(x_test)] == test[target]).mean())


def miss_forest(train, holed, rounds=3):
    """MissForest with boosted trees (Stekhoven and Bühlmann, 2012), learning from `train` and `holed` together."""
    both = pd.concat([train, holed], ignore_index=True)
    levels = {name: pd.Index(both[name].dropna().unique()) for name in texts(both)}
    x = both.assign(**{name: known.get_indexer(both[name]) for name, known in levels.items()}).astype(float)
    holes = both.isna()
    for name in x:
        seen = x.loc[~holes[name], name]
        x.loc[holes[name], name] = seen.mode()[0] if name in levels else seen.mean()
    for name in list(holes.sum().sort_values().loc[lambda count: count > 0].index) * rounds:
        others = x.drop(columns=name)
        kinds = {"categorical_features": [other in levels for other in others], "random_state": 0}
        # Without a little shrinkage the classifier diverges on rare levels.
        classifier = HistGradientBoostingClassifier(l2_regularization=1, early_stopping=False, max_iter=50, **kinds)
        model = classifier if name in levels else HistGradientBoostingRegressor(**kinds)
        model.fit(others[~holes[name]], x.loc[~holes[name], name])
        x.loc[holes[name], name] = model.predict(others[holes[name]])
    x = x.assign(**{name: known[x[name].astype(int)] for name, known in levels.items()})
    return x[len(train) :].set_axis(holed.index)


def imputation_errors(truth, holed, filled):
    """The mean over the columns of the numbers' RMSE, in standard deviations, and of the categories' error rate."""
    hidden, labels = holed.isna() & truth.notna(), texts(truth)
    numbers = truth.drop(columns=labels)
    errors = ((filled[numbers.columns] - numbers) / numbers.std())[hidden[numbers.columns]]
    wrong = [(filled[name] != truth[name])[hidden[name]].mean() for name in labels]
    return (errors**2).mean().pow(0.5).mean(), np.mean(wrong) if wrong else np.nan


def coverage(truth, holed, copies):
    """The share of hidden numbers inside the central 90% of their draws. Ties are ranked at random."""
    names = [name for name in truth if name not in texts(truth)]
    draws, real = np.stack([copy[names].to_numpy(float) for copy in copies]), truth[names].to_numpy(float)
    below, equal = (draws < real).sum(0), (draws == real).sum(0)
    rank = (below + np.random.default_rng(0).random(real.shape) * (equal + 1)) / (len(copies) + 1)
    return (abs(rank - 0.5) < 0.45)[(holed[names].isna() & truth[names].notna()).to_numpy()].mean()


def outlier_peers(train, test, odd, seed):
    """The AUROC of an isolation forest, and of the mean distance to five standardised neighbours."""
    x, x_test = standardised(train, test)
    forest = -IsolationForest(random_state=seed).fit(x).score_samples(x_test)
    distance = NearestNeighbors(n_neighbors=5).fit(x).kneighbors(x_test)[0].mean(1)
    return roc_auc_score(odd, forest), roc_auc_score(odd, distance)


def with_holes(frame, seed):
    """The frame without a random fifth of its cells."""
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < 0.2)
