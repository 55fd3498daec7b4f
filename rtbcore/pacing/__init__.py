"""Pacing: the forecast of what each λ will buy in the rest of a flight, and the caps on cost per click.

    forecast.py       `SpendForecast`, for `planner`, the cap guard and the learners
    cost_table.py     what requests would cost at each λ, at the training log's prices
    smoothing.py      the compiled updates of the traffic and price estimates
    time_of_day.py    the daily seasonality of both
    cap_guard.py      the minimum λ that keeps a hard cap

Where the cap is a soft target, `soft_target.py` maximizes the score in a market whose levels jump.

    scenarios.py      scenarios for the rest of the day
    score_search.py   the λ with the best mean score over them
"""
