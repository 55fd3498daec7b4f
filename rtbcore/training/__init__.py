"""Batched training flights on a training log, for the learners and the Gymnasium environment.

Start at `simulator`. It draws each flight's auctions with `sampling`, and `step` runs an episode: it sets λ by
`actions`, and returns an `observation` and a reward from `regret`. `plan` derives a λ from the spend forecast of
`rtbcore.pacing`. `controller` runs a trained policy in a replay with the same functions.

The files `market_*` are their counterparts for a soft target. They simulate a fitted model in place of the log's rows.
"""
