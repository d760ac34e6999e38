"""Boosted trees with their defaults, as a program that prints its test loss."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def catboost(
    train: pd.DataFrame, labels: Floats, test: pd.DataFrame, regression: bool, texts: list[str]
) -> Floats:
    from catboost import CatBoostClassifier, CatBoostRegressor

    categories = list(train.select_dtypes("category"))
    model = (CatBoostRegressor if regression else CatBoostClassifier)(
        cat_features=categories,
        text_features=texts or None,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    )
    model.fit(train, labels)
    return np.asarray(model.predict(test) if regression else model.predict_proba(test))


def lightgbm(
    train: pd.DataFrame, labels: Floats, test: pd.DataFrame, regression: bool, texts: list[str]
) -> Floats:
    from lightgbm import LGBMClassifier, LGBMRegressor

    if texts:
        raise SystemExit("LightGBM takes no text.")
    model = (LGBMRegressor if regression else LGBMClassifier)(n_jobs=1, verbose=-1)
    model.fit(train, labels)
    return np.asarray(model.predict(test) if regression else model.predict_proba(test))


PEERS = {"catboost": catboost, "lightgbm": lightgbm}


def loss_of(
    peer: str,
    files: tuple[Path, Path],
    label: str,
    regression: bool,
    categories: list[str],
    texts: list[str],
) -> float:
    """The RMSE or log loss on the second file, after training on the first."""
    train, test = (pd.read_csv(file) for file in files)
    rows, inputs = len(train), pd.concat([train, test], ignore_index=True)
    labels = inputs.pop(label).to_numpy()
    for name in {*categories, *inputs.select_dtypes(exclude=["number", "bool"])} - {*texts}:
        inputs[name] = inputs[name].astype("string").fillna("").astype("category")
    answers = PEERS[peer](inputs[:rows], labels[:rows], inputs[rows:], regression, texts)
    if regression:
        return float(np.sqrt(np.mean((answers - labels[rows:]) ** 2)))
    right = np.unique(labels[:rows]) == labels[rows:, None]
    return float(-np.log((answers * right).sum(axis=1).clip(1e-15)).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("label")
    parser.add_argument("--regression", action="store_true")
    parser.add_argument("--categories", nargs="*", default=[])
    parser.add_argument("--texts", nargs="*", default=[])
    print(loss_of(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
