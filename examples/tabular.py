"""Embed a real table, score its rows as anomalies, and fill in missing cells. Needs pandas and scikit-learn.

The table is the Wisconsin diagnostic breast cancer data (Wolberg, Street and Mangasarian), in its raw units.
"""

import numpy as np
import pyro
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from pyro_vae import VAE, plot

pyro.set_rng_seed(0)
table, benign = load_breast_cancer(return_X_y=True, as_frame=True)
train, test = train_test_split(table, test_size=0.2, random_state=0)
diagnosis = benign.map({0: "malignant", 1: "benign"})

# Embedding. The model scales the columns, picks its size and stops early by itself.
vae = VAE(decoder="gaussian", shape=(30,))
vae.fit(train)
print(vae.evaluate(test))
print("Embeddings:", plot.latent(vae, (table, diagnosis)).save("runs/tabular/latent.png"))
print("Real against generated:", plot.marginals(vae, table).save("runs/tabular/marginals.png"))

# Anomalies. A model that has seen only benign rows finds malignant ones unlikely.
detector = VAE(decoder="gaussian", shape=(30,))
detector.fit(train[benign[train.index] == 1])
print(f"Malignant rows as anomalies: ROC AUC {roc_auc_score(benign[test.index], detector.log_prob(test)):.3f}")

# Imputation. Hide a fifth of all cells, train on what is left, and fill in the held-out rows.
holed = table.mask(np.random.default_rng(0).random(table.shape) < 0.2)
imputer = VAE(decoder="gaussian", shape=(30,), missing=True)
imputer.fit(holed.loc[train.index])
errors = (imputer.impute(holed.loc[test.index]).numpy() - test) / train.std()
hidden = errors.to_numpy()[holed.loc[test.index].isna().to_numpy()]
print(f"Imputation error: {np.sqrt(np.mean(hidden**2)):.2f} standard deviations (the column mean gives about 1)")
