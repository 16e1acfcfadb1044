"""Runs a scikit-learn model that joblib saved. What the model remembers of its training data is the schema."""

import warnings
from typing import Any

import joblib
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, conlist, create_model
from sklearn.base import BaseEstimator
from sklearn.exceptions import InconsistentVersionWarning, NotFittedError
from sklearn.utils.validation import check_is_fitted

from stoker import Reject
from stoker.tasks.columns import columns_of, takes_texts
from stoker.tasks.source import Source, with_types
from stoker.worker.apis.typed.entry import Unservable

_NOTHING_ELSE = ConfigDict(extra="forbid")
_WRITE_A_HANDLER = "Write a handler for it."


class Predictions(BaseModel):
    """A prediction for each row."""

    predictions: list[Any]


class Classified(Predictions):
    """Each row of `probabilities` is in the order of `classes`."""

    classes: list[Any]
    probabilities: list[list[float]]


class Joblib:
    """The handler of the task."""

    def load(self, context: Any) -> None:
        self._model = model = _load(Source.of(context).file)
        classes = getattr(model, "classes_", None)
        # A model with several targets has a list of classes for each, and its probabilities have another form.
        self._has_probabilities = (
            hasattr(model, "predict_proba") and isinstance(classes, np.ndarray) and classes.ndim == 1
        )
        self._names = [str(name) for name in getattr(model, "feature_names_in_", ())]
        self._takes_texts = takes_texts(model)
        self._columns = [] if self._takes_texts else columns_of(model)
        rows: Any = (conlist(self._row_type(), min_length=1), ...)
        request = create_model("Rows", __config__=_NOTHING_ELSE, rows=rows)
        reply = Classified if self._has_probabilities else Predictions
        self.predict = with_types(self.predict, request, reply)  # type: ignore[method-assign]

    def _row_type(self) -> Any:
        """A model that knows its columns' names takes rows only by those, so that no caller can mistake the order."""
        if self._takes_texts:
            return str
        if not (types := [column.type for column in self._columns]):
            raise Unservable("The model does not say which columns it was fitted on.", _WRITE_A_HANDLER)
        if self._names:
            named = enumerate(zip(self._names, types, strict=True))
            fields: dict[str, Any] = {f"field{number}": (kind, Field(alias=name)) for number, (name, kind) in named}
            return create_model("Row", __config__=_NOTHING_ELSE, **fields)
        if all(kind is types[0] for kind in types):
            return conlist(types[0], min_length=len(types), max_length=len(types))
        return tuple[tuple(types)]  # type: ignore[misc]

    def predict(self, request: Any) -> Any:
        """Gives a prediction for each of the rows."""
        try:
            reply = {"predictions": np.asarray(self._model.predict(self._table(request.rows))).tolist()}
            if self._has_probabilities:
                # A table of its own, since a step with `copy=False` has changed the first.
                probabilities = np.asarray(self._model.predict_proba(self._table(request.rows))).tolist()
                reply |= {"classes": self._model.classes_.tolist(), "probabilities": probabilities}
        except ValueError as error:  # how scikit-learn refuses a missing value or an unknown category
            reason = str(error).strip().partition("\n")[0]
            raise Reject(f"The model cannot take these rows: {reason[:300]}", 422) from None
        return reply

    def _table(self, rows: list[Any]) -> Any:
        if self._takes_texts:
            return rows
        cells = (zip(self._columns, vars(row).values() if self._names else row, strict=True) for row in rows)
        values = [[column.missing if value is None else value for column, value in row] for row in cells]
        dtypes = [column.dtype for column in self._columns]
        if self._names:
            import pandas

            # Each column has its dtype from the start, or pandas would turn None into NaN.
            columns = zip(self._names, zip(*values, strict=True), dtypes, strict=True)
            return pandas.DataFrame(
                {name: pandas.Series(each, dtype=dtype) if dtype else list(each) for name, each, dtype in columns}
            )
        if "object" in dtypes or any(isinstance(value, str) for row in values for value in row):
            return np.array(values, dtype=object)
        return np.array(values, dtype="float32" if "float32" in dtypes else None)


def _load(file: str) -> Any:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InconsistentVersionWarning)
        model = joblib.load(file)
    for warning in (each.message for each in caught if isinstance(each.message, InconsistentVersionWarning)):
        saved, installed = warning.original_sklearn_version, warning.current_sklearn_version
        if saved.split(".")[:2] != installed.split(".")[:2]:
            raise Unservable(
                f"The model was saved with scikit-learn {saved}, and may give other answers with {installed}.",
                f"Install scikit-learn=={saved}, or fit and save the model again.",
            )
    if isinstance(model, type) or not callable(getattr(model, "predict", None)):
        raise Unservable(f"The file holds a {type(model).__name__}, which has no predict.", _WRITE_A_HANDLER)
    try:
        if isinstance(model, BaseEstimator):
            check_is_fitted(model)
    except NotFittedError:
        raise Unservable("The model was saved before it was fitted.", "Call fit, and save it again.") from None
    return model
