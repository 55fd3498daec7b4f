import numpy as np
import pandas as pd
import pytest

from bidders import Const, Rand
from rtbcore import replay
from rtbcore.data import load_campaign


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("agent", [Const, Rand])
@pytest.mark.parametrize("max_price", [0.6, 1.3, 2.1])  # at 9 decimals these fit 32 bits, but not times four
def test_constant_bidder_long_decimal_prices_keeps_score(agent, max_price):
    rng = np.random.default_rng(0)
    exact = pd.DataFrame({"click": 0, "price": max_price * rng.random(2000), "pctr": 0.05 * rng.random(2000)})
    rounded = exact.assign(price=exact.price.round(4))
    shares = [replay(load_campaign(log=frame), agent(), "1/4")["share_of_optimum"] for frame in (exact, rounded)]
    assert shares[0] == pytest.approx(shares[1], abs=0.003)
