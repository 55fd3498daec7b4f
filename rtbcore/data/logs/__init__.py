"""The schema of auction logs, and their validation. It turns the batches of `rtbcore.data.tables` into a `Log`.

builder.py      gathers batches, applies the invariants, and sorts by time
schema.py       the columns, and which of a header's are features; options.py has the caller's choices
validation.py   the invariants; leakage.py has the test for features that reveal an outcome
outcomes.py     bid logs: which bids won, the auction type, and what each row says of its price
features.py     categories, quantities and tags; hashing.py gives their codes
units.py        prices as ticks, and pCTRs as probabilities
campaigns.py    the training and test files in a directory; summary.py reads an info.json
"""
