import numpy as np
import pytest

from bidders import Bslb
from rtbcore import BatchAgent, InputError, Live, check_agent, make_protocol, replay
from tests import reference


class BatchBslb(BatchAgent):
    """A `BatchAgent` implementation of `bslb`."""

    def fit(self, task):
        self.lam = task.best_lambda()
        self.observed = []

    def bids(self, requests, state):
        pacing_factor = (
            max(state.auctions_unpaid, 1) / state.flight.auctions * state.flight.budget / max(state.budget_left, 1)
        )
        return requests.pctr.astype(float) / (self.lam * pacing_factor)

    def observe(self, outcomes):
        self.observed.append(outcomes)


@pytest.mark.parametrize("protocol", ["whole", "rlb"])
def test_batch_agent_same_bids_matches_kernel_totals(protocol):
    campaign, protocol = reference.make_random_campaign(rows=5000), make_protocol(protocol, max_bid=10**6)
    batch, kernel = (replay(campaign, agent, "1/8", protocol) for agent in (BatchBslb(), Bslb()))
    assert batch.totals == pytest.approx(kernel.totals, rel=1e-6)


def test_batch_agent_with_delay_observes_requests_and_only_won_outcomes():
    campaign = reference.make_timed_campaign(rows=2000)
    result = replay(campaign, BatchBslb(), "1/8", make_protocol(delay=3))
    observed, test = result.agent.observed, campaign.test[:1940]
    assert len(observed) == 97
    won = np.concatenate([batch.won for batch in observed])
    assert (np.concatenate([batch.paid for batch in observed]) == test.price * won).all()
    assert (np.concatenate([batch.clicks for batch in observed]) == test.click & won).all()
    assert (
        np.concatenate([batch.requests.features["segment"] for batch in observed]) == test.features["segment"]
    ).all()
    assert (observed[1].requests.floor == test.floor[20:40]).all() and (
        observed[1].requests.time == test.time[20:40]
    ).all()
    assert not hasattr(observed[0].requests, "price") and not hasattr(observed[0].requests, "click")


def test_batch_agent_in_live_matches_replay():
    campaign = reference.make_random_campaign(rows=1000)
    result, test = replay(campaign, BatchBslb(), "1/8"), campaign.test
    live = Live(BatchBslb(), campaign.train, result.flight_budget, len(test))
    for pctr, price, click in zip(test.pctr, test.price, test.click, strict=True):
        live.observe(live.bid(pctr) >= price, price, click)
    assert live.totals[:4] == pytest.approx(result.totals)


class NormalizesByBatch(BatchBslb):
    def bids(self, requests, state):
        return 30 * requests.pctr / requests.pctr.mean()


class ReadsAhead(BatchBslb):
    def bids(self, requests, state):
        base_array = requests.pctr
        while base_array.base is not None:
            base_array = base_array.base
        return 30 * requests.pctr / base_array.mean()


def test_check_agent_batch_agent_rejects_only_lookahead_past_episode():
    check_agent(NormalizesByBatch())
    with pytest.raises(InputError, match="when later auctions change"):
        check_agent(ReadsAhead())


class DelegatesBids(BatchAgent):
    bid_function: object = None

    def bids(self, requests, state):
        return self.bid_function(requests)


@pytest.mark.parametrize(
    ("bid_function", "expected_message"),
    [
        (lambda requests: 5.0, r"shape \(\) for 10 requests"),
        (lambda requests: -requests.pctr, r"bids\(\) returned -0\.\d+ at index 0; expected a number >= 0"),
        (lambda requests: requests.price, "AttributeError"),
    ],
)
def test_replay_invalid_batch_bids_error_names_agent_and_episode(bid_function, expected_message):
    with pytest.raises(InputError, match=f"agent DelegatesBids failed in episode 1: .*{expected_message}"):
        replay(reference.make_random_campaign(rows=1000), DelegatesBids(bid_function=bid_function))


@pytest.mark.slow
def test_batch_agent_torch_column_tensor_matches_list():
    import torch

    campaign, weight = reference.make_random_campaign(rows=1000), torch.tensor([[40.0]], requires_grad=True)
    torch_result = replay(campaign, DelegatesBids(bid_function=lambda requests: torch.ones(len(requests), 1) @ weight))
    assert (
        torch_result.totals
        == replay(campaign, DelegatesBids(bid_function=lambda requests: [40] * len(requests))).totals
    )
