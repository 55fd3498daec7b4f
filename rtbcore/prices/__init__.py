"""Price models: the distribution of an auction's market price, given what is known before the bid.

`model.py` combines censored price ranges, price bins, Turnbull's estimator and a decision tree into `PriceModel`.
The other modules use it for price imputation, bid shading, online updates and evaluation on a test log.
"""
