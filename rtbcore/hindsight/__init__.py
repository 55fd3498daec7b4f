"""Hindsight analysis: the result of each λ or budget when every price is known."""
