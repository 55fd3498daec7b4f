"""Simulated markets whose prices depend on a slot, for the tests of price models."""

from dataclasses import replace

import numpy as np

from rtbcore import Campaign, Log

SLOTS = 30


def make_slot_log(seed=0, rows=20_000, unit=1, floors=False):
    """Generate a log with a price level per slot, a fixed competing bid in a third of them, and a `noise` feature."""
    levels = np.random.default_rng(99).lognormal(3.6, 0.7, SLOTS)
    rng = np.random.default_rng(seed)
    slot = rng.integers(SLOTS, size=rows)
    price = levels[slot] * rng.lognormal(0, 0.35, rows)
    price = np.where((slot % 3 == 0) & (rng.random(rows) < 0.5), levels[slot].round(), price)
    floor = rng.integers(0, 60, rows) * (rng.random(rows) < 0.5) * floors
    pctr = np.minimum(rng.lognormal(-5, 0.8, rows), 1)
    log = Log.of(pctr, (np.maximum(price, floor) * unit).astype(np.int64), rng.random(rows) < pctr)
    features = {"slot": slot.astype(np.uint32) + 1, "noise": rng.integers(1, 2000, rows, np.uint32)}
    return replace(log, features=features, floor=floor * unit if floors else None)


def make_slot_campaign(**options):
    return Campaign("slots", make_slot_log(0, **options), make_slot_log(1, **options), "simulated")


def make_noisy_bids(log, level=5000, seed=0):
    """Return linear bids in ticks with log-normal noise, so that their outcomes cover many prices."""
    return np.minimum(log.pctr * level * np.random.default_rng(seed).lognormal(0, 0.3, len(log)), 400).astype(int)
