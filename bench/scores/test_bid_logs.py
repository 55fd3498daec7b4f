"""The accuracy of an agent's value, gain and saving as estimated from a bid log."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from bench.logged_bids import BID_NOISE_STD, make_logged_bids
from bidders import Planner
from rtbcore import Budget, Campaign, Log, as_bid_log, make_protocol, replay
from rtbcore.data import load_campaign
from rtbcore.model.bid_log import attach_bid_outcomes
from rtbcore.utils.time_zones import DAY

LOGGED_SHARES = (1 / 16, 1 / 4)  # of the whole log's cost, which the logged wins cost at second price
# The maximum mean absolute error in value, by price type and by the budget as a share of the logged spend.
TARGETS = {
    "second": {"1/2": 0.01, "1": 0.01, "2": 0.03},
    "first": {"1/2": 0.06, "1": 0.04, "2": 0.06},
}
RANGE_SLACK = 0.005  # by which the truth may lie outside the range
MIN_COVERAGE = 0.95
MAX_MEAN_ERROR = 0.03  # of `gain` and of `saving`, as an absolute difference
BISECTION_STEPS = 9  # for the true saving: the budget is found to within 0.3%

# The export of the second suite. The first half of its days are the training part.
DAY_BID_LEVELS = np.array([1.0, 0.7, 1.3, 1.0, 0.6, 1.5, 0.8, 1.2])
DAY_TRAFFIC = np.array([1.0, 1.2, 0.8, 1.0, 1.3, 0.7, 1.1, 0.9])
FIRST_DAY, SPLIT_DAY = "2025-03-03", "2025-03-07"
FIRST_PRICE_SHARE = 0.5
NO_BID_SHARE = 0.3
SHARED_SHARE = 0.4  # of the requests, on which a second advertiser bids too
RIVAL_PCTR_STD = 0.5  # of the lognormal ratio of its pCTR to the first advertiser's


class Accuracy(NamedTuple):
    """The accuracy of one estimate. `error` and `width` are shares of the true value."""

    error: float
    is_covered: bool
    width: float
    saving_errors: list[float]  # at the logged budget only: with the true prices in the test part, and in both parts


def concatenate_splits(campaign):
    splits = (campaign.train, campaign.test)
    return Log(*(np.concatenate([getattr(part, name) for part in splits]) for name in ("pctr", "price", "click")))


def find_true_saving(campaign, protocol, logged):
    """Return the saving of `planner` on the true test prices of `campaign` against the bid log `logged`."""
    logged_value = logged.pctr[logged.won == 1].sum(dtype=np.float64)
    low, high = logged.logged_cost / 8, logged.logged_cost * 2
    for _ in range(BISECTION_STEPS):
        budget = round(np.sqrt(low * high))
        result = replay(campaign, Planner(), Budget.money(f"{budget}/1000"), protocol)
        low, high = (budget, high) if result["value"] < logged_value else (low, budget)
    return 1 - result["cost"] / logged.logged_cost


def measure_accuracy(campaign, bid_log, share):
    split = len(campaign.train)
    logged_campaign = Campaign(campaign.name, bid_log[:split], bid_log[split:])
    protocol = make_protocol(auction=bid_log.facts.auction)
    estimate = replay(logged_campaign, Planner(), share)
    same_budget = Budget.money(f"{estimate.flight_budget}/1000")
    truth = replay(campaign, Planner(), same_budget, protocol)["value"]
    low, high = estimate["value_range"]
    is_covered = low * (1 - RANGE_SLACK) <= truth <= high * (1 + RANGE_SLACK)
    saving_errors = [
        abs(estimate["saving"] - find_true_saving(market, protocol, logged_campaign.test))
        for market in (Campaign(campaign.name, logged_campaign.train, campaign.test), campaign)
        if share == "1"
    ]
    return Accuracy(abs(estimate["value"] / truth - 1), is_covered, (high - low) / truth, saving_errors)


def format_errors(errors):
    return f"mean error {100 * np.mean(errors):.2f} points, worst {100 * max(errors):.1f}, in {len(errors)} runs"


@pytest.mark.slow
def test_bid_log_estimates_meet_error_and_coverage_targets(suite, report, full):
    campaigns = list({id(campaign): campaign for campaign, _ in suite}.values())
    runs = defaultdict(list)
    for campaign in campaigns if full else campaigns[:1]:
        log = concatenate_splits(campaign)
        for logged_share in LOGGED_SHARES if full else LOGGED_SHARES[:1]:
            bids = make_logged_bids(log, logged_share)
            for auction, targets in TARGETS.items():
                bid_log = as_bid_log(log, bids, auction)
                for share in targets if full else ["1"]:
                    runs[auction, share].append(measure_accuracy(campaign, bid_log, share))

    missed = []
    for (auction, share), accuracies in runs.items():
        errors = [run.error for run in accuracies]
        target = TARGETS[auction][share]
        covered_count = sum(run.is_covered for run in accuracies)
        line = (
            f"{auction} price, budget {share}: mean error {np.mean(errors):.2%} (target {target:.0%}), "
            f"worst {max(errors):.1%}; the range holds the truth in {covered_count} of "
            f"{len(accuracies)}, and its mean width is {np.mean([run.width for run in accuracies]):.1%}"
        )
        report(line)
        if full and np.mean(errors) > target:
            missed.append(line)
        if share == "1":
            same_agent, informed_agent = np.transpose([run.saving_errors for run in accuracies])
            report(line := f"{auction} price, saving against the same fitted agent: {format_errors(same_agent)}")
            report(f"{auction} price, saving against an agent fitted on every price: {format_errors(informed_agent)}")
            if full and same_agent.mean() > MAX_MEAN_ERROR:
                missed.append(line)
    assert not missed
    assert np.mean([run.is_covered for accuracies in runs.values() for run in accuracies]) >= MIN_COVERAGE


def make_export(log, logged_share):
    """Return a bidder's export of the fully priced `log`, with the true `market_price` of each row.

    It has both auction types, requests with no bid, requests with two advertisers' bids, and uneven days.
    """
    rng = np.random.default_rng(1)
    day_edges = np.append(0, DAY_TRAFFIC.cumsum()) / DAY_TRAFFIC.sum() * len(log)
    days = np.interp(np.arange(len(log)), day_edges, np.arange(len(day_edges)))
    first = pd.DataFrame(
        {
            "request_id": np.arange(len(log)),
            "time": np.datetime64(FIRST_DAY, "ms") + (days * DAY).astype("timedelta64[ms]"),
            "advertiser": "north",
            "auction_type": np.where(rng.random(len(log)) < FIRST_PRICE_SHARE, 1, 2),
            "pctr": log.pctr,
            "bid": make_logged_bids(log, logged_share) * DAY_BID_LEVELS[days.astype(int)],
            "market_price": log.price,
            "click": log.click,
        }
    )
    first.loc[rng.random(len(log)) < NO_BID_SHARE, "bid"] = np.nan
    second = first[rng.random(len(log)) < SHARED_SHARE].assign(advertiser="south")
    ratio = rng.lognormal(0, RIVAL_PCTR_STD, len(second))
    second["pctr"] = np.minimum(second["pctr"] * ratio, 1).astype(np.float32)
    second["bid"] *= ratio * rng.lognormal(0, BID_NOISE_STD, len(second))
    rows = pd.concat([first, second]).sort_values(["request_id", "bid"], ascending=[True, False], ignore_index=True)
    rows["bid"] = np.maximum(np.floor(rows["bid"]), 1)
    rows["won"] = ~rows["request_id"].duplicated() & (rows["bid"] >= rows["market_price"])  # the higher bid is sent
    rows["price"] = rows["bid"].where(rows["auction_type"] == 1, rows["market_price"]).where(rows["won"])
    rows["click"] *= rows["won"]
    return rows


def compute_true_gain(export, protocol):
    """Return the gain of `planner` when it knows every market price of `export`, and the logged test cost."""
    bids = export.dropna(subset="bid")
    requests = bids.drop_duplicates("request_id")
    max_pctr = bids.groupby("request_id")["pctr"].max()
    log = Log.of(max_pctr, requests["market_price"], requests["click"], requests["time"])
    log = attach_bid_outcomes(
        log,
        bid=requests["bid"].to_numpy(np.int64),
        won=requests["won"].to_numpy(),
        price_known=np.ones(len(log), bool),
        is_first_price=requests["auction_type"].to_numpy() == 1,
    )
    split = int((requests["time"] < SPLIT_DAY).sum())
    value = replay(Campaign("truth", log[:split], log[split:]), Planner(), protocol=protocol, saving=False)["value"]
    wins = export[export["won"] & (export["time"] >= SPLIT_DAY)]
    return value / wins["pctr"].astype(float).sum() - 1, wins["price"].sum()


@pytest.mark.slow
def test_gain_on_mixed_bid_log_export_meets_error_target(suite, report, full, tmp_path):
    campaigns = list({id(campaign): campaign for campaign, _ in suite}.values())
    gains = defaultdict(list)
    for campaign in campaigns if full else campaigns[:1]:
        log = concatenate_splits(campaign)
        for logged_share in LOGGED_SHARES if full else LOGGED_SHARES[:1]:
            export = make_export(log if full else log[:10_000], logged_share)
            export.drop(columns="market_price").to_csv(tmp_path / "export.csv", index=False)
            exported_campaign = load_campaign(log=tmp_path / "export.csv", advertiser="all", split=SPLIT_DAY)
            for protocol in ("whole", "daily"):
                estimate = replay(exported_campaign, Planner(), protocol=protocol, saving=False)
                true_gain, logged_cost = compute_true_gain(export, protocol)
                assert (estimate["auction"], estimate["budget"]) == ("mixed", logged_cost)
                gains[protocol].append((estimate["gain"], true_gain))

    mean_errors = []
    for protocol, pairs in gains.items():
        estimated, true = np.transpose(pairs)
        errors = np.abs(estimated - true)
        report(
            f"mixed export, {protocol}: gain {estimated.mean():+.1%}, true gain {true.mean():+.1%}; "
            + format_errors(errors)
        )
        mean_errors.append(errors.mean())
    assert not full or max(mean_errors) <= MAX_MEAN_ERROR
