"""The adapter that adjusts an `EpisodeAgent`'s bids per request: by lookalike weights, cold start or shading."""

from typing import ClassVar

import numpy as np

from rtbcore.agents.base import BatchAgent, EpisodeAgent
from rtbcore.agents.cold_start import ColdStart, get_segment_codes
from rtbcore.agents.lookalike import Lookalike, get_lookalike_scores
from rtbcore.agents.state import Outcomes, State
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import write_bids
from rtbcore.engine.lambda_setter import LambdaSetter
from rtbcore.model.requests import Requests
from rtbcore.prices.learning import PriceLearner
from rtbcore.prices.pctr_level import PctrLevel
from rtbcore.prices.shading import Shading


def needs_per_request_bids(agent: EpisodeAgent) -> bool:
    """Return whether the fitted `agent` needs `PerRequestAgent`. Otherwise the kernel runs its whole episodes."""
    return agent.lookalike is not None or agent.cold_start is not None or agent.shading is not None


class PerRequestAgent(BatchAgent):
    """Gets λ from a fitted `agent`, and computes its bids.

    A request's valuation is its pCTR times the cold-start factor and the lookalike weight, divided by λ. The agent's
    shading, or else its formula, converts that to the bid.
    """

    SAVED_FIELDS: ClassVar = {
        "lam": "lam",
        "setter": "setter",
        "cold_start": "cold_start",
        "pctr_level": "pctr_level",
        "price_learner": "price_learner",
        "reported": "_reported",
        "late_clicks": "_late_clicks",
    }

    def __init__(self, agent: EpisodeAgent, task: Task) -> None:
        self.agent = agent
        self.formula = agent.resolve_formula(task)
        self.lookalike = None if agent.lookalike is None else Lookalike(agent.lookalike, task.log)
        self.cold_start = None if agent.cold_start is None else ColdStart(task.seed)
        self.pctr_level = PctrLevel()
        self._shading = agent.shading
        self.rules = task.rules
        self.price_learner = None
        if agent.shading and task.log.has_unknown_prices:
            self.price_learner = PriceLearner(agent.shading.model, self.rules)
        self.setter = LambdaSetter(agent, task)
        self._reported: list[Outcomes] = []  # since the last episode started
        self._late_clicks: list[Requests] = []  # since the last episode started

    @property
    def shading(self) -> Shading | None:
        """The agent's shading, by the latest price model."""
        if self._shading and self.price_learner and self._shading.model is not self.price_learner.model:
            self._shading = Shading(self.price_learner.model, self.rules)
        return self._shading

    def start_episode(self, state: State) -> float:
        if self.lookalike and state.auctions and self._reported:  # Weight the pCTRs, as in the training log.
            weights = np.concatenate([self._compute_weights(batch.requests) for batch in self._reported])
            won = np.concatenate([batch.won for batch in self._reported])
            # With late win notices, the reported batches include requests of other episodes.
            pctr = np.concatenate([batch.requests.pctr for batch in self._reported])
            weighted_pctr = pctr * weights
            state = state._replace(
                pctr=weighted_pctr.astype(np.float32), value=float(weighted_pctr[won].sum()), lookalike=weights[won]
            )
        if self.shading and self._reported:
            self.pctr_level.observe(
                np.concatenate([self._compute_weighted_pctr(batch.requests) for batch in self._reported])
            )
            self._update_price_model(state)
        self._reported.clear()
        while self.cold_start and self._late_clicks:
            self.cold_start.observe_wins(
                self._assign_segment_indices(self._late_clicks.pop()), clicks=np.ones(1), pctr=np.zeros(1)
            )
        self.lam = self.setter.compute_next_lambda(state)
        return self.lam

    def bids(self, requests: Requests, state: State) -> np.ndarray:
        pctr_factor: np.ndarray | float = np.float64(1)  # a Python float would leave the product a float32
        bid_factor: np.ndarray | float = 1.0
        if self.cold_start:
            pctr_factor = pctr_factor * self.cold_start.sample_factors(self._assign_segment_indices(requests))
        if self.lookalike and self.lookalike.applies_to_bid:
            bid_factor = self._compute_weights(requests)
        elif self.lookalike:
            pctr_factor = pctr_factor * self._compute_weights(requests)
        if self.setter.safe_lambda:  # Under a CPC cap, no factor may take the effective λ below `safe_lambda`.
            pctr_factor = np.minimum(pctr_factor, self.lam / self.setter.safe_lambda / np.maximum(bid_factor, 1))
        bids = self._compute_bids(requests, requests.pctr * pctr_factor)
        bids *= bid_factor
        return bids

    def observe(self, outcomes: Outcomes) -> None:
        self._reported.append(outcomes)
        if self.cold_start:
            is_labeled = outcomes.click_known
            segment_indices = self._assign_segment_indices(outcomes.requests)
            self.cold_start.observe_wins(
                segment_indices[is_labeled], outcomes.clicks[is_labeled], outcomes.requests.pctr[is_labeled]
            )

    def observe_late_click(self, request: Requests) -> None:
        """Queue for the cold start a click on the single `request`, whose win is reported without that click."""
        self._late_clicks.append(request)

    def check(self, requests: Requests) -> None:
        if self.lookalike:
            get_lookalike_scores(requests)
        if self.agent.cold_start is not None:
            get_segment_codes(requests, self.agent.cold_start)

    def _update_price_model(self, state: State) -> None:
        """Update the price model from the reported episode, unless `state.budget_left` may have limited its bids."""
        learner = self.price_learner
        if learner is None or learner.is_done or not state.auctions or state.budget_left < self.rules.cap:
            return
        for batch in self._reported:
            requests = self._rescale_to_training_level(batch.requests)
            learner.observe(requests, np.minimum(batch.bids, self.rules.cap), batch.won, batch.paid)
        learner.refit_if_due()

    def _rescale_to_training_level(self, requests: Requests) -> Requests:
        """Return `requests` with the pCTRs rescaled to the level at which the price model was fitted."""
        assert self.shading is not None
        return requests.with_pctr(
            self._compute_weighted_pctr(requests) / self.pctr_level.get_ratio_to(self.shading.model.mean_log_pctr)
        )

    def _compute_bids(self, requests: Requests, pctr: np.ndarray) -> np.ndarray:
        if self.shading:
            return self.shading.shade_bids(self._rescale_to_training_level(requests), valuation=pctr / self.lam)
        bids = np.empty(len(pctr))
        write_bids(pctr, self.lam, self.formula, bids)
        return bids

    def _compute_weights(self, requests: Requests) -> np.ndarray:
        assert self.lookalike is not None
        return self.lookalike.compute_weights(get_lookalike_scores(requests))

    def _compute_weighted_pctr(self, requests: Requests) -> np.ndarray:
        """Return the pCTRs of `requests` times any lookalike weights, as in the agent's training log."""
        return requests.pctr * self._compute_weights(requests) if self.lookalike else requests.pctr

    def _assign_segment_indices(self, requests: Requests) -> np.ndarray:
        assert self.cold_start is not None and self.agent.cold_start is not None
        return self.cold_start.assign_indices(get_segment_codes(requests, self.agent.cold_start))
