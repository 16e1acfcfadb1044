"""Reads the type of each column from a fitted scikit-learn model.

The types matter most for categories. An encoder that learnt 1 takes "1" for an unknown category, and may not say so.
"""

from functools import reduce
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AllowInfNan, BeforeValidator, StrictBool, StrictFloat, StrictInt, StrictStr
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.ensemble import StackingClassifier, StackingRegressor, VotingClassifier, VotingRegressor
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.impute import SimpleImputer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from stoker.worker.apis.typed.entry import Unservable

_FINITE = Annotated[StrictFloat, AllowInfNan(False)]
_FLAG_AS_NUMBER = BeforeValidator(lambda value: int(value) if type(value) is bool else value)
_ENSEMBLES = (VotingClassifier, VotingRegressor, StackingClassifier, StackingRegressor)
_ONE_FOR_EACH_TARGET = (OneVsRestClassifier, MultiOutputClassifier, MultiOutputRegressor)
_NEWER_WRAPPERS = ("FixedThresholdClassifier", "TunedThresholdClassifierCV", "FrozenEstimator")  # not in release 1.4

# In each of them, null is a missing value. The model says whether it can take one.
# A number may be true or false, as in the columns that `pandas.get_dummies` makes.
NUMBER = Annotated[_FINITE, _FLAG_AS_NUMBER] | None
TEXT = StrictStr | None
FLAG = StrictBool | None
WHOLE = Annotated[StrictInt, _FLAG_AS_NUMBER] | None
ANY = StrictStr | StrictBool | StrictInt | _FINITE | None


class Column(NamedTuple):
    """What a request may hold in one column, and the form in which the model must be given it."""

    type: Any
    missing: float | None = np.nan  # what null becomes. To an encoder, None and NaN are different categories.
    dtype: str | None = None  # None leaves it to the values


def takes_texts(model: Any) -> bool:
    """Whether a row is one text. A vectorizer that reads files would take a client's text for a path."""
    first = _first_step(model)
    if members := _members(first):
        return all(map(takes_texts, members))
    return isinstance(first, CountVectorizer | HashingVectorizer) and first.input == "content"


def columns_of(model: Any) -> list[Column]:
    """Empty if the model does not know how many it has."""
    count = getattr(model, "n_features_in_", 0)
    columns = _columns(model, count) if count else []
    # KMeans takes only the precision that it was fitted with.
    centres = getattr(_steps(model)[-1], "cluster_centers_", None)
    if getattr(centres, "dtype", None) == np.float32:
        return [each._replace(dtype=each.dtype or "float32") if each.type is NUMBER else each for each in columns]
    return columns


def _columns(model: Any, count: int) -> list[Column]:
    columns, start = _of_first_step(_first_step(model), count), _steps(model)[0]
    if isinstance(start, SimpleImputer) and start.missing_values is None:
        return [each._replace(missing=None, dtype="object") for each in columns]
    return columns


def _of_first_step(first: Any, count: int) -> list[Column]:
    if isinstance(first, ColumnTransformer):
        return _through_columns(first, count)
    if isinstance(encoder := getattr(first, "_preprocessor", None), ColumnTransformer):  # of gradient boosting
        return _through_columns(encoder, count)
    if takes_texts(first):
        return [Column(StrictStr)] * count
    if members := _members(first):
        return [reduce(_narrower, each) for each in zip(*(_columns(part, count) for part in members), strict=True)]
    if len(categories := getattr(first, "categories_", ())) >= count:  # an imputer may add indicators at the end
        return [_of_categories(values) for values in categories[:count]]
    is_ours = type(first).__module__.startswith("sklearn.")
    takes_only_numbers = is_ours and not isinstance(first, FunctionTransformer | SimpleImputer)
    # Such as a bagging ensemble of pipelines, or trees that encode categories themselves.
    hides_steps = any("__" in name for name in first.get_params()) if is_ours else True
    has_categories = getattr(first, "is_categorical_", None) is not None
    return [Column(NUMBER if takes_only_numbers and not (hides_steps or has_categories) else ANY)] * count


def _through_columns(transformer: Any, count: int) -> list[Column]:
    columns = [Column(ANY)] * count
    names = [str(name) for name in getattr(transformer, "feature_names_in_", ())]
    for _, step, chosen in transformer.transformers_:
        if isinstance(step, str):
            continue
        if isinstance(chosen, slice) and str in (type(chosen.start), type(chosen.stop)):  # pandas includes its end
            chosen = slice(chosen.start and names.index(chosen.start), chosen.stop and names.index(chosen.stop) + 1)
        keys = chosen if isinstance(chosen, slice) else np.atleast_1d(chosen).tolist()
        if isinstance(keys, list) and keys and isinstance(keys[0], str):
            keys = [names.index(name) for name in keys]
        positions = np.arange(count)[keys].tolist() if keys else []
        for position, column in zip(positions, _columns(step, len(positions)), strict=True):
            columns[position] = _narrower(columns[position], column)
    return columns


def _narrower(one: Column, other: Column) -> Column:
    """For a column that two steps read. Of two folds of the data, one may have had no missing value."""
    if one.type is other.type and other.missing is None:
        return other
    return other if one in (Column(ANY), Column(NUMBER)) and other != Column(ANY) else one


def _members(model: Any) -> list[Any]:
    """The fitted parts to which a model hands its input unchanged."""
    if isinstance(model, FeatureUnion):
        return [part for _, part in model.transformer_list]
    if isinstance(model, CalibratedClassifierCV):
        return [each.estimator for each in model.calibrated_classifiers_]
    if isinstance(model, TransformedTargetRegressor):
        return [model.regressor_]
    if type(model).__name__ in _NEWER_WRAPPERS:
        return [getattr(model, "estimator_", model.estimator)]
    return list(model.estimators_) if isinstance(model, _ENSEMBLES + _ONE_FOR_EACH_TARGET) else []


def _steps(model: Any) -> list[Any]:
    model = getattr(model, "best_estimator_", model)
    if not isinstance(model, Pipeline):
        return [model]
    return [inner for _, step in model.steps if step not in (None, "passthrough") for inner in _steps(step)] or [None]


def _first_step(model: Any) -> Any:
    """The first that depends on what kind of value it is given."""
    steps = _steps(model)
    return next((step for step in steps if not isinstance(step, SimpleImputer)), steps[0])


def _of_categories(categories: Any) -> Column:
    values = [each.item() if isinstance(each, np.generic) else each for each in categories.tolist()]
    kinds = {type(value) for value in values if value is not None and value == value}
    known: dict[type, Any] = {str: TEXT, bool: FLAG, int: WHOLE, float: NUMBER}
    if categories.dtype.kind in "mM" or not all(issubclass(kind, tuple(known)) for kind in kinds):
        raise Unservable(
            "The model has a column whose categories JSON cannot hold, such as dates.", "Write a handler for it."
        )
    dtype = {"O": "object", "U": "object", "f": categories.dtype.name}.get(categories.dtype.kind)
    return Column(known.get(kinds.pop(), ANY) if len(kinds) == 1 else ANY, None if None in values else np.nan, dtype)
