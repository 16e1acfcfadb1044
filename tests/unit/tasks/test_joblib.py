"""The table that a request becomes, judged by the model's own answers for its training data."""

import json

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from stoker.worker.apis.typed.entry import Unservable
from support.typed import as_json, task_handler

NUMBERS = np.array([[1.0, 20], [5, 3], [7, 1], [2, 30]])


def table(values, dtype=None):
    return pd.DataFrame({"a": pd.Series(values, dtype=dtype), "b": [1.0, 2, 1, 2]})


def encoding(*steps, columns=None):
    steps = steps or [OneHotEncoder(handle_unknown="ignore")]
    first = make_column_transformer((make_pipeline(*steps), columns or ["a"]), remainder="passthrough")
    return make_pipeline(first, LogisticRegression())


def voting(*models):
    return VotingClassifier([(str(n), model) for n, model in enumerate(models)], voting="soft")


def boosting():
    return HistGradientBoostingClassifier(min_samples_leaf=1, max_iter=2)


def serving(folder, model, data):
    joblib.dump(model.fit(data.copy(), [0, 1, 1, 0]), folder / "model.joblib")
    return task_handler("Joblib", folder / "model.joblib")


WITH_NONE = table(["x", None, "y", "z"], object)
CASES = {
    "a step that changes its input": (make_pipeline(StandardScaler(copy=False), LogisticRegression()), NUMBERS),
    "clusters in float32": (make_pipeline(StandardScaler(), KMeans(2)), NUMBERS.astype("float32")),
    "None among texts": (encoding(), WITH_NONE),
    "NaN among texts": (encoding(), table(["x", np.nan, "y", "z"], object)),
    "None among flags": (encoding(), table([True, None, False, True], object)),
    "NaN among numbers": (encoding(), table([1, np.nan, 2, 3])),
    "None to impute": (
        encoding(SimpleImputer(missing_values=None, strategy="constant"), OrdinalEncoder()),
        table(["x", None, "y", "z"], object),
    ),
    "categories in float32": (encoding(), table([0.1, 0.2, 0.3, 0.4], "float32")),
    "an array of objects": (encoding(columns=[0]), np.array([[2**53 + n, 0.5] for n in range(4)], object)),
    "flags as numbers": (LogisticRegression(), table([True, False, False, True])),
    "trees with categories": (boosting(), table(["x", None, "y", "z"], "category")),
    "an imputer's indicators": (
        encoding(SimpleImputer(strategy="constant", add_indicator=True), OneHotEncoder()),
        table(["x", np.nan, "y", "z"], object),
    ),
    "flags imputed beside integers": (
        encoding(SimpleImputer(strategy="most_frequent"), OneHotEncoder(), columns=["a", "b"]),
        table([True, False, False, True]).astype({"b": int}),
    ),
    "a vote": (voting(encoding(), encoding()), WITH_NONE),
    "a calibration": (CalibratedClassifierCV(encoding(), cv=2), WITH_NONE),
    "a threshold": (FixedThresholdClassifier(encoding()), WITH_NONE),
    "one against the rest": (OneVsRestClassifier(encoding()), WITH_NONE),
    "a transformed target": (TransformedTargetRegressor(make_pipeline(encoding()[0], Ridge())), WITH_NONE),
    "a vote on texts": (voting(make_pipeline(TfidfVectorizer(), LogisticRegression())), np.array(["aa", "bb"] * 2)),
}


@pytest.mark.parametrize(("model", "data"), CASES.values(), ids=CASES)
def test_a_row_gets_the_models_own_answer_alone_and_among_others(tmp_path, model, data):
    handler = serving(tmp_path, model, data)
    rows = data.tolist() if isinstance(data, np.ndarray) else json.loads(data.to_json(orient="records"))
    key, method = ("probabilities", "predict_proba") if hasattr(model, "predict_proba") else ("predictions", "predict")
    expected = pytest.approx(getattr(model, method)(data.copy()))
    assert handler(as_json({"rows": rows})).json[key] == expected
    assert [handler(as_json({"rows": [row]})).json[key][0] for row in rows] == expected


@pytest.mark.parametrize(
    "model", [boosting(), encoding(columns=slice("a", "a")), voting(LogisticRegression(), encoding())]
)
def test_a_category_takes_only_the_type_that_was_learnt(tmp_path, model):
    handler = serving(tmp_path, model, table([1, 2, 3, 4], "category"))
    assert [*handler(as_json({"rows": [{"a": "2", "b": 1}]})).fields] == ["rows.0.a"]


def test_categories_that_no_request_could_match_are_refused(tmp_path):
    with pytest.raises(Unservable, match="categories JSON cannot hold"):
        serving(tmp_path, encoding(), table(pd.date_range("2025-01-01", periods=4)))
