"""Reads the type of each column from a fitted scikit-learn model.

The types matter most for categories. An encoder that learnt 1 takes "1" for an unknown category, and may not say so.
"""

from typing import Annotated, Any

import numpy as np
from pydantic import AllowInfNan, StrictBool, StrictFloat, StrictInt, StrictStr
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

# In each of them, null is a missing value. The model says whether it can take one.
NUMBER = Annotated[StrictFloat, AllowInfNan(False)] | None
TEXT = StrictStr | None
FLAG = StrictBool | None
WHOLE = StrictInt | None
ANY = StrictStr | StrictBool | StrictInt | NUMBER


def takes_texts(model: Any) -> bool:
    """Whether a row is one text. A vectorizer that reads files would take a client's text for a path."""
    first = _first_step(model)
    if isinstance(first, FeatureUnion):
        return all(takes_texts(part) for _, part in first.transformer_list)
    return isinstance(first, CountVectorizer | HashingVectorizer) and first.input == "content"


def columns_of(model: Any) -> list[Any]:
    """Empty if the model does not know how many it has."""
    count = getattr(model, "n_features_in_", 0)
    return _types(model, count) if count else []


def _types(model: Any, count: int) -> list[Any]:
    first = _first_step(model)
    if isinstance(first, ColumnTransformer):
        return _through_columns(first, count)
    if takes_texts(first):
        return [StrictStr] * count
    if len(categories := getattr(first, "categories_", ())) == count:
        return [_type_of(values) for values in categories]
    is_ours = type(first).__module__.startswith("sklearn.")
    takes_only_numbers = is_ours and not isinstance(first, FunctionTransformer | FeatureUnion | SimpleImputer)
    # Such as a voting ensemble of pipelines, or trees that encode categories themselves.
    hides_steps = any("__" in name for name in first.get_params()) if is_ours else True
    has_categories = getattr(first, "is_categorical_", None) is not None
    return [NUMBER if takes_only_numbers and not (hides_steps or has_categories) else ANY] * count


def _through_columns(transformer: Any, count: int) -> list[Any]:
    types = [ANY] * count
    names = [str(name) for name in getattr(transformer, "feature_names_in_", ())]
    for _, step, chosen in transformer.transformers_:
        if isinstance(step, str) or (isinstance(chosen, slice) and str in (type(chosen.start), type(chosen.stop))):
            continue
        keys = chosen if isinstance(chosen, slice) else np.atleast_1d(chosen).tolist()
        if isinstance(keys, list) and keys and isinstance(keys[0], str):
            keys = [names.index(name) for name in keys]
        positions = np.arange(count)[keys].tolist() if keys else []
        for position, kind in zip(positions, _types(step, len(positions)), strict=True):
            if types[position] in (ANY, NUMBER) and kind is not ANY:
                types[position] = kind
    return types


def _first_step(model: Any) -> Any:
    """The first that depends on what kind of value it is given."""
    model = getattr(model, "best_estimator_", model)
    if not isinstance(model, Pipeline):
        return model
    steps = [step for _, step in model.steps if step not in (None, "passthrough")]
    return _first_step(next((step for step in steps if not isinstance(step, SimpleImputer)), steps[0]))


def _type_of(categories: Any) -> Any:
    kinds = {type(value) for value in categories.tolist() if value is not None and value == value}
    known: dict[type, Any] = {str: TEXT, bool: FLAG, int: WHOLE, float: NUMBER}
    return known.get(kinds.pop(), ANY) if len(kinds) == 1 else ANY
