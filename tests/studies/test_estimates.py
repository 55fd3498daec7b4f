"""Intervals across campaigns, in simulations where the true difference is known."""

import numpy as np
import pytest

from bidders import Lin, Planner, Rand
from cli.views.study import format_verdicts, print_summary
from rtbcore.studies import Study
from rtbcore.studies.estimates import classify_difference, compute_campaign_interval
from rtbcore.studies.summary import summarise_records

CAMPAIGN_COUNT = 6
SEED_COUNT = 5
# Distributions of the true difference across campaigns, each with mean 0.
DISTRIBUTIONS = {
    "normal": lambda rng: rng.normal(size=CAMPAIGN_COUNT),
    "uniform": lambda rng: rng.uniform(-1, 1, CAMPAIGN_COUNT),
    "exponential": lambda rng: rng.exponential(size=CAMPAIGN_COUNT) - 1,
    "negated exponential": lambda rng: 1 - rng.exponential(size=CAMPAIGN_COUNT),
    "lognormal": lambda rng: rng.lognormal(0, 0.5, CAMPAIGN_COUNT) - np.exp(0.5**2 / 2),
}


@pytest.mark.parametrize(("seed_count", "seed_noise"), [(1, 0), (SEED_COUNT, 0.5)])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_campaign_interval_in_simulation_covers_true_difference(distribution, seed_count, seed_noise):
    rng = np.random.default_rng(0)
    noise = seed_noise * rng.normal(size=(500, seed_count, CAMPAIGN_COUNT))
    low, high = np.array([compute_campaign_interval(DISTRIBUTIONS[distribution](rng) + each) for each in noise]).T
    assert np.mean((low <= 0) & (high >= 0)) >= 0.9


@pytest.mark.parametrize(
    ("distribution", "campaign_scale", "seed_scale"),
    [*((name, 1, 0) for name in DISTRIBUTIONS), ("normal", 0, 0), ("exponential", 0.3, 1)],
)
def test_campaign_interval_of_equal_agents_rarely_excludes_zero(distribution, campaign_scale, seed_scale):
    """Give each agent independent campaign effects, seed effects and residual noise."""
    rng = np.random.default_rng(0)

    def sample_scores():
        effects = campaign_scale * DISTRIBUTIONS[distribution](rng) + seed_scale * rng.normal(size=(SEED_COUNT, 1))
        return effects + 0.5 * rng.normal(size=(SEED_COUNT, CAMPAIGN_COUNT))

    verdicts = [classify_difference(compute_campaign_interval(sample_scores() - sample_scores())) for _ in range(500)]
    assert np.mean(np.array(verdicts) != "unclear") <= 0.07


def make_records(template, agent, shares):
    """Copy the record `template` for `agent`, with the `shares` of the optimum, of shape (seeds, campaigns)."""
    records = []
    for (seed, campaign), share in np.ndenumerate(shares):
        names = {"agent": agent, "seed": seed, "campaign": f"c{campaign}", "share_of_optimum": share}
        records.append(template | {"result": template["result"] | names, "draws": len(shares) > 1})
    return records


@pytest.fixture(scope="module")
def template(campaigns):
    return Study.run(campaigns[0], [Lin()]).records[0]


@pytest.mark.parametrize(("campaign_count", "scope"), [(2, "these logs"), (5, "these logs"), (6, "campaigns")])
def test_summary_with_loss_on_all_campaigns_is_worse_within_observed_range(template, campaign_count, scope, capsys):
    shares = np.array([[0.4, 0.989, 0.98, 0.97, 0.985, 0.96][:campaign_count]])
    records = make_records(template, "a", shares) + make_records(template, "b", np.full_like(shares, 0.99))
    summary = summarise_records(records, "b")
    difference = summary[1]["versus_baseline"]
    assert (difference["scope"], difference["share_of_optimum_verdict"]) == (scope, "worse")
    assert difference["share_of_optimum_interval"] == pytest.approx([-0.59, -0.001])
    print_summary(Study(records, [], "b"), summary)
    assert ("campaigns are too few" in capsys.readouterr().out) == (scope == "these logs")


def test_summary_with_few_campaigns_and_noisy_seeds_is_unclear_within_possible_values(template):
    noisy = make_records(template, "noisy", np.array([[0.98, 0.97], [0.8, 0.7]]))
    summary = summarise_records(noisy + make_records(template, "b", np.full((1, 2), 0.99)), "b")
    difference = summary[1]["versus_baseline"]
    assert difference["share_of_optimum_verdict"] == "unclear"
    assert difference["share_of_optimum_interval"][1] == pytest.approx(1 - 0.99)


def test_summary_with_lead_on_one_campaign_is_unclear(template):
    outlier = make_records(template, "outlier", np.array([[0.99, 0.89, 0.89, 0.9]]))
    constant = make_records(template, "constant", np.full((3, 4), 0.9))
    summary = summarise_records(outlier + constant, "constant")
    difference = summary[0]["versus_baseline"]
    assert difference["share_of_optimum"] == pytest.approx(0.07 / 4)
    assert (difference["scope"], difference["share_of_optimum_verdict"]) == ("these logs", "unclear")
    assert [difference[f"runs_{outcome}"] for outcome in ("won", "lost", "tied")] == [3, 6, 3]
    assert [difference[f"campaigns_{outcome}"] for outcome in ("won", "lost", "tied")] == [1, 2, 1]
    assert "runs won 3, lost 6" in format_verdicts(summary)[0]


def test_study_on_one_log_states_scope_and_runs_deterministic_agent_once(campaigns):
    study = Study.run(campaigns[0], [Planner(), Rand()], seeds=[4, 7])
    assert [(run["agent"], run["seed"]) for run in study.runs] == [("planner", 4), ("rand", 4), ("rand", 7)]
    assert "On this log only" in format_verdicts(summarise_records(study.records, "rand"))[0]


def test_summary_with_duplicate_deterministic_runs_counts_them_once(template):
    once = make_records(template, "a", np.array([[0.9, 0.8]])) + make_records(template, "b", np.array([[0.7, 0.9]]))
    copies = [record | {"result": record["result"] | {"seed": seed}} for record in once for seed in range(3)]
    assert summarise_records(copies, "a") == summarise_records(once, "a")
