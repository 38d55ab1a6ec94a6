"""What skl2onnx and onnxmltools make of trained models."""

import numpy as np
import pytest

from tests.support.checking import assert_same, interpreter, oracle, runner

pytest.importorskip("skl2onnx")

import lightgbm
import skl2onnx
from sklearn import ensemble, feature_extraction, neighbors, preprocessing, svm

from benchmarks.classical_models import RECIPES, SMALL, from_booster, numbers

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::sklearn.exceptions.ConvergenceWarning")

X = numbers(200, 0)["x"]
CLASSES = np.digitize(X[:, 0] + X[:, 1] * X[:, 2], [-0.5, 0.5])


@pytest.mark.parametrize("name", RECIPES)
def test_the_benchmarks_models(name):
    model, _ = RECIPES[name].trained(SMALL)
    run = runner(model)
    for rows in (1, 10_000):
        inputs = list(RECIPES[name].inputs(rows, 1).values())
        assert_same(run(inputs), oracle(model, inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (
            ensemble.RandomForestClassifier(3, random_state=0),
            {"decision_leaf": True, "decision_path": True, "zipmap": False},
        ),
        (ensemble.HistGradientBoostingClassifier(max_iter=3), None),
        (ensemble.AdaBoostClassifier(n_estimators=3, random_state=0), None),
        (ensemble.BaggingRegressor(n_estimators=3, max_features=0.5, random_state=0), None),
        (neighbors.KNeighborsRegressor(), {"optim": "cdist"}),
        (svm.SVC(kernel="poly"), None),
        (svm.OneClassSVM(), None),
        (preprocessing.KBinsDiscretizer(3, encode="onehot-dense", strategy="uniform"), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_estimators(estimator, options):
    model = skl2onnx.to_onnx(estimator.fit(X, CLASSES), X, options=options, target_opset={"": 21, "ai.onnx.ml": 3})
    inputs = list(numbers(50, 1).values())
    assert_same(interpreter(model)(inputs), oracle(model, inputs), atol=1e-5)


def test_hashed_features():
    words = np.array([["cat", "dog"], ["elephant", "é"]], object)
    hasher = feature_extraction.FeatureHasher(8, input_type="string", dtype=np.float32).fit(words)
    model = skl2onnx.to_onnx(hasher, initial_types=[("x", skl2onnx.common.data_types.StringTensorType([None, 2]))])
    assert_same(interpreter(model)([words]), [hasher.transform(words).toarray()])


def test_lightgbms_categories():
    x = X.copy()
    x[:, 3] = np.arange(len(x)) % 12
    estimator = lightgbm.LGBMRegressor(n_estimators=3, min_data_per_group=2, cat_smooth=1, n_jobs=1, verbose=-1)
    estimator.fit(x, np.isin(x[:, 3], [1, 4, 7, 9]) + x[:, 0] / 4, categorical_feature=[3])
    assert "||" in str(estimator.booster_.dump_model())
    assert_same(interpreter(from_booster(estimator))([x]), [estimator.predict(x).astype("float32")[:, None]])
