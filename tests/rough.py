"""The perturbations of the rough suite, which real traffic has and benchmark logs lack. Each returns a new campaign."""

from dataclasses import replace

import numpy as np

from rtbcore.model.log import downcast_ticks


def alternate_pctrs(campaign):
    """Multiply the pCTRs by 0.4 in every second block of 2,000 rows, counted from the first training row."""
    rows = np.arange(len(campaign.train) + len(campaign.test))
    train, test = np.split(np.where(rows // 2000 % 2, 0.4, 1), [len(campaign.train)])
    return replace(
        campaign,
        train=replace(campaign.train, pctr=(campaign.train.pctr * train).astype(np.float32)),
        test=replace(campaign.test, pctr=(campaign.test.pctr * test).astype(np.float32)),
    )


def add_floor(campaign):
    """Raise the test prices to at least the training median."""
    price = downcast_ticks(np.maximum(campaign.test.price, int(np.median(campaign.train.price))))
    return replace(campaign, test=replace(campaign.test, price=price))


def lower_training_pctrs(campaign):
    """Divide the training pCTRs by 4, as after a change of click model."""
    return replace(campaign, train=replace(campaign.train, pctr=campaign.train.pctr / np.float32(4)))


PERTURBATIONS = {"swing": alternate_pctrs, "floor": add_floor, "level": lower_training_pctrs}
