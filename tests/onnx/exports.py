"""Train small models, export them with default settings, and score a CSV file with each.

The library that trained a model gives the right answers. Usage: exports.py BINARY [FLAG...]
"""

import io
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from catboost.utils import convert_to_onnx_object
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import (
    ensemble,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    svm,
    tree,
)
from sklearn import preprocessing as prepare
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(400, 5)).astype(np.float32), columns=list("abcde"))
X["a"] = RANDOM.integers(0, 9, 400).astype(np.float32)
GAPS = X.mask(RANDOM.random(X.shape) < 0.1)
MIXED = X.assign(town=RANDOM.choice(["Lyon", "Köln", "Oslo"], 400), kind=RANDOM.choice(["p", "q"], 400))
MIXED = MIXED.astype({"town": object, "kind": object})
VALUE = (np.sin(X["a"] * 2.4) + X["b"] * X["c"] + X["d"]).to_numpy()
CLASSES = [np.digitize(VALUE, [0]), np.digitize(VALUE, [-1, 0, 1])]
NAMES = [np.array(["no", "yes", "maybe", "never"])[own] for own in CLASSES]

# A trained model, the rows as it takes them, those rows as a table, and its export.
Trained = tuple[Any, Any, pd.DataFrame, onnx.ModelProto]


def scikit_learn() -> Iterator[Trained]:
    x = X.to_numpy()
    classifiers = [
        tree.DecisionTreeClassifier(), ensemble.RandomForestClassifier(7, min_samples_leaf=3),
        ensemble.ExtraTreesClassifier(7, min_samples_leaf=3), ensemble.AdaBoostClassifier(n_estimators=5),
        ensemble.GradientBoostingClassifier(n_estimators=9), linear_model.LogisticRegression(),
        ensemble.HistGradientBoostingClassifier(max_iter=9), linear_model.RidgeClassifier(),
        svm.SVC(probability=True), svm.SVC(kernel="poly"), svm.LinearSVC(), naive_bayes.GaussianNB(),
        neighbors.KNeighborsClassifier(1), neural_network.MLPClassifier(max_iter=20),
    ]  # fmt: skip
    regressors = [
        ensemble.RandomForestRegressor(7), ensemble.GradientBoostingRegressor(n_estimators=9),
        linear_model.Ridge(), svm.SVR(), svm.NuSVR(kernel="sigmoid", gamma=0.01),
        make_pipeline(prepare.Normalizer("max"), linear_model.Ridge()),
        make_pipeline(prepare.MinMaxScaler(), prepare.Binarizer(threshold=0.45), linear_model.Ridge()),
    ]  # fmt: skip
    tasks: list[tuple[Any, Any]] = [(model, y) for model in classifiers for y in NAMES]
    for model, y in tasks + [(model, VALUE) for model in regressors]:
        yield model.fit(x, y), x, X, to_onnx(model, x[:1])
    fill = SimpleImputer(strategy="constant", missing_values="", fill_value="none")
    for encoder in make_pipeline(fill, prepare.OneHotEncoder()), prepare.OrdinalEncoder():
        columns = make_column_transformer(
            (encoder, ["town", "kind"]), (prepare.StandardScaler(), list("abcde"))
        )
        model = make_pipeline(columns, linear_model.LogisticRegression()).fit(MIXED, NAMES[1])
        yield model, MIXED, MIXED, to_onnx(model, MIXED[:1])


def boosters() -> Iterator[Trained]:
    types, gaps = [("X", FloatTensorType([None, 5]))], GAPS.to_numpy()
    for y in VALUE, *CLASSES:
        model = (XGBRegressor if y is VALUE else XGBClassifier)(n_estimators=9).fit(gaps, y)
        yield model, gaps, GAPS, convert_xgboost(model, initial_types=types)
    rows = GAPS.assign(a=X["a"])
    for y in VALUE, *NAMES:
        kind = LGBMRegressor if y is VALUE else LGBMClassifier
        model = kind(n_estimators=9, verbose=-1, min_data_per_group=5)
        model.fit(rows.to_numpy(), y, categorical_feature=[0])
        yield model, rows.to_numpy(), rows, convert_lightgbm(model, initial_types=types)
        kind = CatBoostRegressor if y is VALUE else CatBoostClassifier
        model = kind(iterations=9, verbose=0, allow_writing_files=False).fit(gaps, y)
        yield model, gaps, GAPS, convert_to_onnx_object(model)


def difference(model: Any, rows: Any, scored: pd.DataFrame) -> str | None:
    wanted, got = np.ravel(model.predict(rows)), scored.iloc[:, 0].to_numpy()
    if wanted.dtype.kind == "f":
        return None if np.allclose(got, wanted, 1e-4, 1e-4) else "the values differ"
    if (got != wanted).any():
        return f"{(got != wanted).sum()} labels differ"
    if hasattr(model, "predict_proba"):
        is_close = np.allclose(scored.iloc[:, 1:], model.predict_proba(rows), 1e-3, 1e-4)
        return None if is_close else "the probabilities differ"
    return None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count = failures = 0
    for family in scikit_learn, boosters:
        for model, rows, table, exported in family():
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(exported, path := Path(folder, "model.onnx"))
                command = [sys.argv[1], "run", str(path), "--inputs", "-", *sys.argv[2:]]
                text = table.to_csv(index=False).encode()
                ran = subprocess.run(command, input=text, capture_output=True, check=False)
            if ran.returncode:
                problem: str | None = ran.stderr.decode()
            else:
                problem = difference(model, rows, pd.read_csv(io.BytesIO(ran.stdout)))
            count, failures = count + 1, failures + bool(problem)
            if problem:
                print(f"FAIL {model!r:.70}: {problem}")
    print(f"{count - failures} of {count} exports agree with their libraries")
    sys.exit(failures > 0)
