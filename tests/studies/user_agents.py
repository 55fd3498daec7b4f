"""User-defined agents that are slow, crash or raise. Tests load a copy of this file."""

import os
import sys
import time
from pathlib import Path

import numpy as np

from bidders import Lin
from rtbcore import AuctionAgent, EpisodeAgent


class Slow(EpisodeAgent):
    crash_marker: str = ""

    def fit(self, task):
        time.sleep(0.1)
        self.lam = task.best_lambda() * (1 + task.seed / 10)
        if self.crash_marker and task.seed == 2 and not Path(self.crash_marker).exists():
            Path(self.crash_marker).touch()
            os.kill(os.getpid(), 9)

    def act(self, state):
        return self.lam


class Fatal(Slow):
    def fit(self, task):
        if task.seed == 1:
            os._exit(3)
        super().fit(task)


class Broken(Slow):
    def act(self, state):
        if state.flight.budget >= 50_000:
            raise RuntimeError("too much money")
        return self.lam


class Checkpointed(Lin):
    checkpoint: str = ""

    def fit(self, task):
        self.b0 = float(Path(self.checkpoint).read_text())
        super().fit(task)


class Quick(EpisodeAgent):
    def act(self, state):
        return 1e-3


class Featured(Quick):
    def fit(self, task):
        assert "domain" in task.log.features


class Exits(Quick):
    def act(self, state):
        sys.exit()


class ExitsInFit(Quick):
    def fit(self, task):
        sys.exit(3)


class ExitsInTraining(Quick):
    def trained(self, campaign, protocol, seed, others=()):
        sys.exit("no GPU")


class Prints(Quick):
    def fit(self, task):
        print("from Python")
        os.write(1, b"from a library\n")


class Hangs(AuctionAgent):
    @staticmethod
    def bid(pctr, auctions_left, budget_left, table):
        print("bidding")
        while pctr < 2:
            pctr = np.sin(pctr)
        return pctr
