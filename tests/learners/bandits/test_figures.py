from learners.bandits import run_ads
from learners.bandits.figures import runs_figure


def test_runs_figure_with_few_clicks_clips_ctr_at_zero():
    result = run_ads("random", "rare", impressions=2000, runs=3)
    ctr_axes = runs_figure([result]).axes[0]
    (band,) = ctr_axes.collections
    assert band.get_paths()[0].vertices[:, 1].min() == 0
    assert ctr_axes.get_ylim()[0] == 0
