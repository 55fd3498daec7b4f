"""The logging policy: an agent that repeats the bids recorded in the log."""

import numpy as np

from rtbcore import BatchAgent, InputError, Requests, State


class Logged(BatchAgent):
    """Makes the log's own bids again: the baseline on a log with a bid column.

    On a bid log it has the log's own wins, payments and budget, whatever the protocol and the budget of the replay.
    """

    name = "logged"
    random = False
    is_logging_policy = True
    under_cap = "refuse"

    def check(self, requests: Requests) -> None:
        if requests.logged_bid is None:
            raise InputError(
                'the agent logged needs a log with its bids; name their column with `columns={"bid": NAME}`'
            )

    def bids(self, requests: Requests, state: State) -> np.ndarray:
        return np.asarray(requests.logged_bid)
