"""The model behind pCTRs and lookalike scores: scikit-learn's logistic regression, cross-fitted and calibrated.

One regression is fitted without each fold. A training row gets its out-of-fold score, which is as noisy as a test
row's. A test row gets the mean score of all regressions.

scikit-learn and SciPy take a second to load, so they are imported lazily.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rtbcore import InputError, Log
from rtbcore.utils.display import Progress

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from sklearn.linear_model import LogisticRegression

    from learners.ctr.encoding import FeatureEncoder

FOLD_COUNT = 5  # each regression sees 80% of the rows; more folds would cost time for little gain
MAX_ROWS_PER_CLASS = 150_000  # more non-clicks add little where clicks are rare
CHUNK_ROWS = 200_000  # rows per scoring batch, so that a long log is never encoded at once
FOLD_CHECK_ROWS = 10_000  # per class: enough to show that it spans several folds, without a long sort

# The inverse regularization strengths, tried in order until the validation loss rises.
C_VALUES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
DEFAULT_C = 0.1  # used if the validation fold is empty
TOLERANCE = 1e-3  # times the click rate, since the gradient shrinks with it
MAX_ITERATIONS = 200  # bounds the time. A fit that stops there is still calibrated afterwards
CALIBRATION_TOLERANCE = 1e-8  # a two-parameter fit is cheap to converge
MIN_SLOPE = 0.05  # of the calibration. A negative slope would invert noise, and at zero all rows would tie
SLOPE_PRIOR_STD = 0.3  # of the Gaussian prior on the recalibration slope, with mean 1: few clicks barely move it
PCTR_EPSILON = 1e-7  # pCTRs are clipped this far from 0 and 1, whose log odds are infinite


class Scores(NamedTuple):
    """A score for each row of a campaign's training and test splits."""

    train: np.ndarray
    test: np.ndarray


class TrainingSample(NamedTuple):
    """The training rows that the regressions are fitted on."""

    features: csr_array
    click: np.ndarray
    fold: np.ndarray


class FoldModels(NamedTuple):
    """One regression for each fold, fitted without it."""

    weights: np.ndarray  # by encoded feature and fold
    biases: np.ndarray  # by fold


class Calibration(NamedTuple):
    """The affine map from a regression's score to the log odds of a click."""

    slope: float
    offset: float


def predict_log_odds(
    train: Log, test: Log, feature_names: Sequence[str], progress: Progress, score_name: str
) -> Scores:
    """Fit on `train`, and return the calibrated log odds of a click for each row of both splits.

    Args:
        train: The training split, with at least `FOLD_COUNT` clicks and as many non-clicks.
        test: The test split. Only its features are read.
        names: The features to use.
        progress: Called during fitting, and then during scoring.
        what: The name of the scores in progress messages, such as "pCTRs".
    """
    from sklearn.exceptions import ConvergenceWarning

    from learners.ctr.encoding import FeatureEncoder

    rng = np.random.default_rng(0)  # fixed, so that a log always gets the same scores
    folds = _assign_folds(train, rng)
    rows, log_odds_correction = _sample_rows(train, rng)
    encoder = FeatureEncoder(train, rows, feature_names)
    if encoder.matrix.shape[1] == 0:
        raise InputError("no value of a feature occurs twice in the training part")
    sample = TrainingSample(features=encoder.matrix.astype(np.float64), click=train.click[rows], fold=folds[rows])

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        models = _fit_folds(sample, _select_c(sample), progress, f"Fitting {score_name}")
    slope, offset = _calibrate(sample, models)
    calibration = Calibration(slope, offset + log_odds_correction)

    return _score_splits(train, test, folds, encoder, models, calibration, progress, f"Computing {score_name}")


def recalibrate_log_odds(train: Log, test: Log) -> Scores:
    """Return the log odds of both splits' own pCTRs after Platt scaling, fitted to the clicks of `train`."""
    from scipy.optimize import minimize
    from scipy.special import expit, logit

    def to_log_odds(pctr: np.ndarray) -> np.ndarray:
        return logit(pctr.clip(PCTR_EPSILON, 1 - PCTR_EPSILON))

    rows, log_odds_correction = _sample_rows(train, np.random.default_rng(0))
    click = train.click[rows]
    scores = to_log_odds(train.pctr[rows]).astype(np.float64)
    centre = float(scores.mean())  # Centring decorrelates the slope and the offset.
    scores -= centre

    # scikit-learn's penalty shrinks the slope towards 0, but this one must shrink towards 1.
    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, list[float]]:
        slope, offset = coefficients
        fitted = slope * scores + offset
        residuals = expit(fitted) - click
        loss = (np.logaddexp(0, fitted) - click * fitted).sum() + ((slope - 1) / SLOPE_PRIOR_STD) ** 2 / 2
        return loss, [residuals @ scores + (slope - 1) / SLOPE_PRIOR_STD**2, residuals.sum()]

    start = [1.0, logit(click.mean())]
    slope, offset = minimize(
        compute_loss_and_gradient, start, jac=True, bounds=[(MIN_SLOPE, None), (None, None)]
    ).x.tolist()
    offset += float(log_odds_correction) - slope * centre
    return Scores(train=slope * to_log_odds(train.pctr) + offset, test=slope * to_log_odds(test.pctr) + offset)


def _get_known_click_mask(log: Log) -> np.ndarray:
    """Return a mask of the rows of `log` whose click is known. A bid log's lost rows are scored, but not fitted."""
    return np.ones(len(log), bool) if log.won is None else log.won.view(bool)


def _assign_folds(log: Log, rng: np.random.Generator) -> np.ndarray:
    """Return the fold of each row of `log`, grouped by user so that a user's clicks cannot leak across folds."""
    folds = rng.integers(FOLD_COUNT, size=len(log), dtype=np.uint8)
    if log.user is not None:
        fold_of_user = (log.user % FOLD_COUNT).astype(np.uint8)
        folds = np.where(log.user > 0, fold_of_user, folds)  # 0 is an unknown user
    # Every regression needs both classes, so a class within a single fold is redistributed round-robin.
    for label in (0, 1):
        rows = np.flatnonzero(_get_known_click_mask(log) & (log.click == label))
        if len(np.unique(folds[rows[:FOLD_CHECK_ROWS]])) < 2:
            folds[rows] = np.arange(len(rows)) % FOLD_COUNT
    return folds


def _sample_rows(log: Log, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Return the indices of up to about `MAX_ROWS_PER_CLASS` rows per class, and the correction to the log odds."""
    click_known = _get_known_click_mask(log)
    class_sizes = np.array([np.count_nonzero(click_known) - log.clicks, log.clicks])
    probability_by_class = np.minimum(MAX_ROWS_PER_CLASS / class_sizes, 1).astype(np.float32)
    rows = np.flatnonzero(click_known & (rng.random(len(log), np.float32) < probability_by_class[log.click]))
    non_click_probability, click_probability = probability_by_class
    return rows, np.log(non_click_probability / click_probability)


def _create_regression(sample: TrainingSample, c: float, warm_start: bool) -> LogisticRegression:
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=c, warm_start=warm_start, tol=TOLERANCE * sample.click.mean(), max_iter=MAX_ITERATIONS)


def _select_c(sample: TrainingSample) -> float:
    """Return the C in `C_VALUES` with the lowest log loss on fold 0 of `sample`, fitted on the other folds."""
    from sklearn.metrics import log_loss

    held_out = sample.fold == 0
    if not held_out.any():
        return DEFAULT_C
    fit_features = sample.features[~held_out]
    held_out_features = sample.features[held_out]

    model = _create_regression(sample, DEFAULT_C, warm_start=True)
    best_c = DEFAULT_C
    best_loss = math.inf
    for c in C_VALUES:
        model.set_params(C=c).fit(fit_features, sample.click[~held_out])
        loss = log_loss(sample.click[held_out], model.predict_proba(held_out_features), labels=[0, 1])
        if loss > best_loss:
            break
        if loss < best_loss:
            best_c = c
            best_loss = loss
    return best_c


def _fit_folds(sample: TrainingSample, c: float, progress: Progress, score_name: str) -> FoldModels:
    model = _create_regression(sample, c, warm_start=False)  # A warm start would leak data across folds.
    weights = np.empty((sample.features.shape[1], FOLD_COUNT))
    biases = np.empty(FOLD_COUNT)
    for fold in range(FOLD_COUNT):
        is_training = sample.fold != fold
        model.fit(sample.features[is_training], sample.click[is_training])
        weights[:, fold] = model.coef_[0]
        biases[fold] = model.intercept_[0]
        progress(score_name, fold + 1, FOLD_COUNT)
    # A regression whose held-out fold has many clicks scores all rows lower. With few clicks, that would give the
    # training scores extra variance, negatively correlated with the clicks. So the models' mean scores are equalized.
    mean_scores = sample.features.mean(axis=0) @ weights + biases
    return FoldModels(weights, biases + mean_scores.mean() - mean_scores)


def _calibrate(sample: TrainingSample, models: FoldModels) -> Calibration:
    """Fit Platt scaling: a logistic regression of the clicks of `sample` on its out-of-fold scores."""
    from sklearn.linear_model import LogisticRegression

    scores = _select_out_of_fold(sample.features @ models.weights + models.biases, sample.fold)
    platt = LogisticRegression(tol=CALIBRATION_TOLERANCE).fit(scores.reshape(-1, 1), sample.click)
    slope = float(platt.coef_[0, 0])
    if slope >= MIN_SLOPE:
        return Calibration(slope, offset=float(platt.intercept_[0]))
    # The features are uninformative, so the mean score is mapped to the sample's click rate.
    click_rate = sample.click.mean()
    log_odds = np.log(click_rate / (1 - click_rate))
    return Calibration(MIN_SLOPE, offset=log_odds - MIN_SLOPE * scores.mean())


def _select_out_of_fold(scores_by_fold: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return each row's score from the regression that excluded its fold."""
    return scores_by_fold[np.arange(len(folds)), folds]


def _score_splits(
    train: Log,
    test: Log,
    folds: np.ndarray,
    encoder: FeatureEncoder,
    models: FoldModels,
    calibration: Calibration,
    progress: Progress,
    score_name: str,
) -> Scores:
    weights = encoder.expand_weights(models.weights)
    total_rows = len(train) + len(test)

    def iterate_chunks(log: Log, row_offset: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the row indices of each chunk of `log`, and their scores by fold."""
        for start in range(0, len(log), CHUNK_ROWS):
            end = min(start + CHUNK_ROWS, len(log))
            rows = np.arange(start, end)
            yield rows, encoder.hash_rows(log, rows) @ weights + models.biases
            progress(score_name, row_offset + end, total_rows)

    log_odds = Scores(train=np.empty(len(train), np.float32), test=np.empty(len(test), np.float32))
    for rows, scores_by_fold in iterate_chunks(train, row_offset=0):
        log_odds.train[rows] = calibration.slope * _select_out_of_fold(scores_by_fold, folds[rows]) + calibration.offset
    for rows, scores_by_fold in iterate_chunks(test, row_offset=len(train)):
        log_odds.test[rows] = calibration.slope * scores_by_fold.mean(axis=1) + calibration.offset
    return log_odds
