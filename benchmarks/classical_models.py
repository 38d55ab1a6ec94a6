"""Seeded models of scikit-learn, LightGBM and XGBoost, as skl2onnx and onnxmltools export them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common import data_types as booster_types
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import ensemble, impute, linear_model, neighbors, neural_network, preprocessing, svm
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

from relay_onnx.core.dtypes import Array

FEATURES = 20
_CITIES = np.array(["Lagos", "Lima", "Oslo", "Pune", "São Paulo", "東京"], object)
_SPECIES = np.array(["setosa", "versicolor", "virginica"], object)
_WORDS = [
    first + second
    for first in ["ba", "de", "fi", "go", "hu", "ka", "le", "mi", "no", "pu", "ra", "se", "ti", "vo", "zu"]
    for second in "bdgklmnprstz"
]


@dataclass(frozen=True)
class Scale:
    """How large the models are."""

    samples: int
    trees: int
    neurons: int


FULL = Scale(samples=4000, trees=100, neurons=100)
SMALL = Scale(samples=150, trees=4, neurons=8)


def numbers(rows: int, seed: int) -> dict[str, Array]:
    return {"x": np.random.default_rng(seed).standard_normal((rows, FEATURES), np.float32)}


def numbers_with_gaps(rows: int, seed: int) -> dict[str, Array]:
    x = numbers(rows, seed)["x"]
    x[np.random.default_rng([seed, 1]).random(x.shape) < 0.03] = np.nan
    return {"x": x}


def numbers_and_cities(rows: int, seed: int) -> dict[str, Array]:
    return numbers_with_gaps(rows, seed) | {"city": np.random.default_rng([seed, 2]).choice(_CITIES, (rows, 1))}


def texts(rows: int, seed: int) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    sentences = (" ".join(rng.choice(_WORDS, rng.integers(5, 30))).capitalize() + "." for _ in range(rows))
    return {"text": np.array(list(sentences), object)[:, None]}


def _quantity(x: Array) -> Array:
    """What the models learn: it depends on every feature, and is not linear."""
    x = np.nan_to_num(x)
    noise = np.random.default_rng(0).normal(0, 0.3, len(x))
    return x @ np.linspace(1, 0.1, FEATURES) + 2 * np.sin(2 * x[:, 0]) * x[:, 1] + x[:, 2] * x[:, 3] + noise


def _class(x: Array, classes: int) -> Array:
    quantity = _quantity(x)
    return np.digitize(quantity, np.quantile(quantity, np.arange(1, classes) / classes))


def _from_sklearn(estimator: Any, **inputs: Any) -> onnx.ModelProto:
    # onnxruntime's default locale is not on every machine.
    options = {TfidfVectorizer: {"locale": "C"}}
    if hasattr(estimator, "predict_proba"):
        options[id(estimator)] = {"zipmap": False}
    types = list((inputs or {"x": FloatTensorType([None, FEATURES])}).items())
    return skl2onnx.convert_sklearn(estimator, None, types, options=options, target_opset={"": 21, "ai.onnx.ml": 3})


def from_booster(estimator: Any) -> onnx.ModelProto:
    types = [("x", booster_types.FloatTensorType([None, FEATURES]))]
    if isinstance(estimator, xgboost.XGBModel):
        return onnxmltools.convert_xgboost(estimator, initial_types=types)
    return onnxmltools.convert_lightgbm(estimator, initial_types=types, zipmap=False)


def _forest(scale: Scale, x: Array, city: Array) -> onnx.ModelProto:
    numeric = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = ColumnTransformer(
        [("x", numeric, list(range(FEATURES))), ("city", preprocessing.OneHotEncoder(), [FEATURES])]
    )
    pipeline = make_pipeline(columns, ensemble.RandomForestClassifier(scale.trees, random_state=0))
    pipeline.fit(np.hstack([x, city]), _class(x + (city == "Oslo"), 3))
    return _from_sklearn(pipeline, x=FloatTensorType([None, FEATURES]), city=StringTensorType([None, 1]))


def _text_classifier(_scale: Scale, text: Array) -> onnx.ModelProto:
    pipeline = make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression())
    pipeline.fit(text[:, 0], [sentence.count("a") % 3 for sentence in text[:, 0]])
    return _from_sklearn(pipeline, text=StringTensorType([None, 1]))


def _svc(_scale: Scale, x: Array) -> onnx.ModelProto:
    x = x[: len(x) // 2]
    return _from_sklearn(svm.SVC(probability=True, random_state=0).fit(x, _class(x, 3)))


def _svr(_scale: Scale, x: Array) -> onnx.ModelProto:
    x = x[: len(x) // 2]
    return _from_sklearn(svm.SVR().fit(x, _quantity(x)))


def _knn(_scale: Scale, x: Array) -> onnx.ModelProto:
    x = x[: len(x) // 4]
    return _from_sklearn(neighbors.KNeighborsClassifier().fit(x, _class(x, 3)))


def _logistic_regression(_scale: Scale, x: Array) -> onnx.ModelProto:
    return _from_sklearn(linear_model.LogisticRegression().fit(x, _SPECIES[_class(x, 3)]))


def _gradient_boosting(scale: Scale, x: Array) -> onnx.ModelProto:
    estimator = ensemble.GradientBoostingClassifier(n_estimators=scale.trees, max_features="sqrt", random_state=0)
    return _from_sklearn(estimator.fit(x, _class(x, 2)))


def _mlp(scale: Scale, x: Array) -> onnx.ModelProto:
    estimator = neural_network.MLPClassifier([scale.neurons], tol=0.1, random_state=0)
    return _from_sklearn(estimator.fit(x, _class(x, 3)))


def _isolation_forest(scale: Scale, x: Array) -> onnx.ModelProto:
    return _from_sklearn(ensemble.IsolationForest(n_estimators=scale.trees, random_state=0).fit(x))


def _lightgbm_classifier(scale: Scale, x: Array) -> lightgbm.LGBMModel:
    return lightgbm.LGBMClassifier(n_estimators=scale.trees, n_jobs=1, verbose=-1).fit(x, _class(x, 2))


def _lightgbm_regressor(scale: Scale, x: Array) -> lightgbm.LGBMModel:
    return lightgbm.LGBMRegressor(n_estimators=scale.trees, n_jobs=1, verbose=-1).fit(x, _quantity(x))


def _xgboost_classifier(scale: Scale, x: Array) -> xgboost.XGBModel:
    return xgboost.XGBClassifier(n_estimators=scale.trees, n_jobs=1).fit(x, _class(x, 3))


def _xgboost_regressor(scale: Scale, x: Array) -> xgboost.XGBModel:
    return xgboost.XGBRegressor(n_estimators=scale.trees, n_jobs=1).fit(x, _quantity(x))


def _large_ensemble(_scale: Scale, x: Array) -> onnx.ModelProto:
    quick = {"max_bin": 63, "colsample_bytree": 0.3, "n_jobs": 1, "verbose": -1}
    estimator = lightgbm.LGBMRegressor(
        n_estimators=1000, num_leaves=255, min_child_samples=2, learning_rate=0.01, **quick
    )
    return from_booster(estimator.fit(x, _quantity(x)))


@dataclass(frozen=True)
class Recipe:
    title: str
    train: Callable[..., Any]
    """From a scale and the inputs: an ONNX model, or a booster."""
    inputs: Callable[[int, int], dict[str, Array]] = numbers
    """From a number of rows and a seed."""
    has_trees: bool = False

    def trained(self, scale: Scale) -> tuple[onnx.ModelProto, str | None]:
        """The model, and LightGBM's own text for it if it is one of LightGBM's."""
        result = self.train(scale, **self.inputs(scale.samples, 0))
        if isinstance(result, onnx.ModelProto):
            return result, None
        is_lightgbm = isinstance(result, lightgbm.LGBMModel)
        return from_booster(result), result.booster_.model_to_string() if is_lightgbm else None


RECIPES = {
    "forest": Recipe("Imputer, scaler, one-hot strings, forest", _forest, numbers_and_cities, has_trees=True),
    "gradient-boosting": Recipe("Gradient boosting", _gradient_boosting, has_trees=True),
    "isolation-forest": Recipe("Isolation forest", _isolation_forest, has_trees=True),
    "lightgbm-classifier": Recipe("LightGBM classifier", _lightgbm_classifier, numbers_with_gaps, has_trees=True),
    "lightgbm-regressor": Recipe("LightGBM regressor", _lightgbm_regressor, has_trees=True),
    "xgboost-classifier": Recipe("XGBoost classifier", _xgboost_classifier, numbers_with_gaps, has_trees=True),
    "xgboost-regressor": Recipe("XGBoost regressor", _xgboost_regressor, has_trees=True),
    "logistic-regression": Recipe("Logistic regression, string labels", _logistic_regression),
    "svc": Recipe("SVC with probabilities", _svc),
    "svr": Recipe("SVR", _svr),
    "knn": Recipe("k nearest neighbours", _knn),
    "mlp": Recipe("MLP", _mlp),
    "tf-idf": Recipe("TF-IDF on raw text, logistic regression", _text_classifier, texts),
}
LARGE = Recipe("1,000 trees of 255 leaves", _large_ensemble, has_trees=True)
