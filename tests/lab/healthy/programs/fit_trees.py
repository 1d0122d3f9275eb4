"""Fits LightGBM on OpenMP threads, and a random forest across joblib's processes, in turn."""

import lightgbm
from common import SEED, running
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score

rows, labels = make_classification(100_000, 60, n_informative=20, random_state=SEED)
while running():
    lightgbm.LGBMClassifier(n_estimators=300, n_jobs=2, verbose=-1).fit(rows, labels)
    cross_val_score(RandomForestClassifier(40), rows[:20000], labels[:20000], cv=4, n_jobs=2)
