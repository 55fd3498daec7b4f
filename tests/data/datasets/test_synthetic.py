import numpy as np
import pytest

from rtbcore.data import CAMPAIGNS, simulate
from rtbcore.data.datasets import published

HOUR = 3_600_000


@pytest.fixture(scope="module", params=CAMPAIGNS)
def campaign(request):
    return simulate(request.param)


def test_published_training_auctions_sum_to_known_total():
    assert sum(statistics.train.auctions for statistics in CAMPAIGNS.values()) == 15_395_258


def test_synthetic_campaign_has_exact_counts_and_calibrated_pctr(campaign):
    statistics = CAMPAIGNS[campaign.name]
    assert campaign.source == "simulated"
    for log, counts in ((campaign.train, statistics.train), (campaign.test, statistics.test)):
        assert (log.auctions, log.clicks, log.cost) == counts
        assert (log.pctr.dtype, log.price.dtype, log.click.dtype) == (np.float32, np.uint16, np.uint8)
        assert log.price.max() <= 300 and 0 < log.pctr.min() < log.pctr.max() < 1
        assert log.pctr.sum(dtype=float) == pytest.approx(log.clicks, rel=0.001)
        for rows in (log.pctr > 2 * log.pctr.mean(), log.price < 50):
            expected = log.pctr[rows].sum(dtype=float)
            assert abs(int(log.click[rows].sum()) - expected) < 4 * expected**0.5


def test_synthetic_campaign_matches_published_quantiles_and_correlation(campaign):
    statistics, log = CAMPAIGNS[campaign.name], campaign.train
    assert np.quantile(log.price, published.PRICE_LEVELS) == pytest.approx(statistics.price_quantiles, abs=1)
    relative_pctrs = np.quantile(log.pctr, published.PCTR_LEVELS) / log.pctr.mean()
    assert relative_pctrs == pytest.approx(statistics.pctr_quantiles, rel=0.02)
    logs = np.log(np.maximum(log.price[::5], 1.0)), np.log(log.pctr[::5])
    assert np.corrcoef(*logs)[0, 1] == pytest.approx(statistics.correlation, abs=0.02)


def test_synthetic_campaign_spans_ten_days_with_seasonality_and_drift(campaign):
    train, test = campaign.train, campaign.test
    assert (np.diff(np.concatenate([train.time, test.time])) >= 0).all()
    days = [int(time // (24 * HOUR)) for time in (train.time[0], train.time[-1], test.time[0], test.time[-1])]
    assert np.diff(days).tolist() == [6, 1, 2]
    band = train.time // (2 * HOUR) % 12
    traffic = np.bincount(band)
    assert 100 * traffic / len(train) == pytest.approx(published.BAND_TRAFFIC, abs=0.05)
    price = np.bincount(band, train.price) / traffic / train.price.mean()
    assert price == pytest.approx(published.BAND_PRICE, abs=0.1)
    levels = [np.median(chunk[::10]) for chunk in np.array_split(train.pctr, 14)]
    assert 1.1 < max(levels) / min(levels) < 4


def test_simulate_is_deterministic():
    first, second = simulate("2997").test, simulate("2997").test
    for column in ("pctr", "price", "click", "time"):
        assert np.array_equal(getattr(first, column), getattr(second, column))
    assert first.price[:6].tolist() == [9, 11, 6, 31, 75, 7]
