"""The scores in docs/results.md that no single command prints."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from bidders import Bslb, Lin, Pid, Planner
from learners import Dqn, Drlb, Sac, from_policy, train, with_lookalike, with_pctr
from rtbcore import PROTOCOLS, Budget, as_bid_log, make_protocol, optimum, price_quality, replay
from rtbcore.data import CAMPAIGNS, load_campaign
from tests.learners.rl.test_learners import measure_gap_closed
from tests.rough import PERTURBATIONS

FIRST_PRICE = make_protocol(auction="first")
SHARES = [f"1/{2**k}" for k in range(6, 0, -1)]
TARGETS = {"2997": (0.81, 4.36), "season2": (0.84, 3.60)}  # the minimum score of planner, and the maximum ANLP


@pytest.fixture
def runs(suite, full):
    return suite if full else suite[:1]


def replay_shares(runs, agent, protocol="whole"):
    return np.array([replay(campaign, agent, share, protocol)["share_of_optimum"] for campaign, share in runs])


def score_learner(runs, learner, seeds):
    """Return the mean share of the optimum of `learner` on `runs`, trained with each of `seeds`, and untrained."""
    scores = []
    for campaign, group in itertools.groupby(runs, key=lambda run: run[0]):
        campaign_runs = list(group)
        agents = [learner.trained(campaign, PROTOCOLS["whole"], seed) for seed in seeds]
        untrained = replay_shares(campaign_runs, learner.make_untrained_copy(agents[0].weights))
        scores.append([np.mean([replay_shares(campaign_runs, agent) for agent in agents]), untrained.mean()])
    return np.mean(scores, axis=0)


@pytest.mark.parametrize("learner", [Sac(), Dqn(), Drlb(), Sac(recipe="paper"), Sac(actions="plan")])
def test_untrained_learner_holds_lam0_unless_it_has_a_plan(runs, report, full, learner):
    if not full:
        pytest.skip("only with --scores")
    _, untrained = score_learner(runs, replace(learner, updates=1), [0])
    report(f"{learner.name}, recipe={learner.recipe}, actions={learner.actions}: untrained {untrained:.4f}")
    assert untrained > 0.98 if learner.actions == "plan" else untrained < 0.88


@pytest.mark.parametrize("lam0_factor", [0.5, 2])
@pytest.mark.parametrize("learner", [Drlb, Sac, Dqn])
def test_paper_recipe_with_wrong_lam0_recovers_on_real_log(real_data, report, full, learner, lam0_factor):
    if not full:
        pytest.skip("only with --scores")
    campaign = load_campaign(log=real_data / "rlb/2997/test.theta.txt", split=0.5)
    gap_closed = measure_gap_closed(campaign, learner(recipe="paper", lam0_factor=lam0_factor))
    report(f"{learner.name} from {lam0_factor} × λ₀ closes {gap_closed:.0%} of the gap to the optimum")
    assert gap_closed >= 0.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", PERTURBATIONS)
def test_planner_on_rough_suite_beats_other_pacers(kind, runs, report, full):
    perturbed = {id(campaign): PERTURBATIONS[kind](campaign) for campaign, _ in runs}
    perturbed_runs = [(perturbed[id(campaign)], share) for campaign, share in runs]
    scores = {agent.name: replay_shares(perturbed_runs, agent).mean() for agent in (Planner(), Pid(), Bslb())}
    trained, untrained = score_learner(perturbed_runs, Sac() if full else Sac(updates=1), range(3 if full else 1))
    line = ", ".join(
        f"{name} {score:.4f}" for name, score in (scores | {"sac": trained, "untrained": untrained}).items()
    )
    report(f"rough suite, {kind}: {line}")
    assert scores["planner"] >= (max(scores.values()) if full else 0.95)


def test_first_price_shading_beats_linear_bids(runs, report, full):
    protocol = FIRST_PRICE
    shaded, linear = (replay_shares(runs, Planner(shade=shade), protocol) for shade in (True, False))
    gains = shaded / linear - 1
    report(f"first price: planner {shaded.mean():.3f}, unshaded {linear.mean():.3f}; better in {sum(gains > 0)} runs")
    report(f"first price: shading gains {np.median(gains):.1%} in the median run, and at least {min(gains):.1%}")
    sac = Sac() if full else Sac(updates=1)
    sac_shares = [
        replay_shares(runs[start : start + 6], sac.trained(runs[start][0], protocol, 0), protocol)
        for start in range(0, len(runs), 6)
    ]
    others = ", ".join(f"{agent.name} {replay_shares(runs, agent, protocol).mean():.3f}" for agent in (Pid(), Lin()))
    report(f"first price: sac {np.mean(sac_shares):.3f}, {others}")
    assert shaded.mean() > linear.mean()


def load_with_features(directory, name):
    if name == "season2":
        return load_campaign(log=directory / "season2.csv.gz", features=True)
    return load_campaign(
        train=directory / f"{name}.train.csv.gz", test=directory / f"{name}.test.csv.gz", features=True
    )


def censor_training_log(campaign):
    """Replace the training split by the first-price bid log of a noisy linear bidder that wins 1/4 of the cost."""
    pctr = np.append(campaign.train.pctr, campaign.test.pctr)
    price = np.append(campaign.train.price, campaign.test.price).astype(np.int64)
    noisy_pctr = pctr * np.random.default_rng(0).lognormal(0, 0.3, len(pctr))
    critical_lams = noisy_pctr / np.maximum(price, 1)  # the λ
    order = np.argsort(-critical_lams)
    lam = critical_lams[order[np.searchsorted(price[order].cumsum(), price.sum() / 4)]]
    bids = np.minimum(noisy_pctr / lam, 400)[: len(campaign.train)]
    return replace(campaign, train=as_bid_log(campaign.train, bids, "first"))


def map_features(campaign, transform):
    def map_log(log):
        features = {name: transform(column) for name, column in log.features.items()} if transform else {}
        return replace(log, features=features)

    return replace(campaign, train=map_log(campaign.train), test=map_log(campaign.test))


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_first_price_with_features_meets_targets(name, real_data, report, full):
    campaign = load_with_features(real_data / "features", name)
    min_score, max_anlp = TARGETS[name]
    quality = price_quality(campaign)
    report(f"{name}: ANLP {quality.anlp:.3f} (target at most {max_anlp}), one histogram {quality.anlp_pooled:.3f}")

    # As money, since a share of a bid log's cost is another amount.
    amounts = [
        Budget.of(share).compute_ticks(campaign, FIRST_PRICE) / 1000 for share in (SHARES if full else SHARES[:1])
    ]

    def compute_score(market, agent):
        return np.mean(
            [replay(market, agent, None, FIRST_PRICE, money=amount)["share_of_optimum"] for amount in amounts]
        )

    planner = compute_score(campaign, Planner())
    unshaded = compute_score(campaign, Planner(shade=False))
    sac = compute_score(campaign, (Sac() if full else Sac(updates=1)).trained(campaign, FIRST_PRICE, 0))
    censored = compute_score(censor_training_log(campaign), Planner())
    shuffled = compute_score(map_features(campaign, np.random.default_rng(0).permutation), Planner())
    pooled = compute_score(map_features(campaign, None), Planner())
    report(f"{name}: planner {planner:.3f} (target at least {min_score}), unshaded {unshaded:.3f}")
    report(f"{name}: sac {sac:.3f} (target at most 0.01 below planner)")
    report(f"{name}: planner trained on wins and losses {censored:.3f} (target at most 0.03 below)")
    report(f"{name}: shuffled features {shuffled:.3f}, none {pooled:.3f} (target within 0.005)")

    assert quality.anlp <= max_anlp
    if full:
        assert planner >= min_score
        assert sac >= planner - 0.01
        assert censored >= planner - 0.03
        assert abs(shuffled - pooled) <= 0.005


@pytest.mark.slow
@pytest.mark.parametrize(("tightness", "delay"), [(0.5, 0), (0.8, 0), (0.8, 3)])
def test_agents_under_cap_overrun_by_at_most_two_percent(runs, report, full, tightness, delay):
    def make_capped_protocol(campaign, share):
        _, _, cost, value = optimum(campaign.test, Budget.of(share).compute_ticks(campaign, PROTOCOLS["whole"]))
        return make_protocol(max_cpc=tightness * cost / value / 1000, delay=delay)

    # To save time, a log's one policy is trained under the cap of its middle budget.
    sac = Sac() if full else Sac(updates=1)
    campaigns = {id(campaign): campaign for campaign, _ in runs}
    trained = {
        key: sac.trained(campaign, make_capped_protocol(campaign, "1/8"), 0) for key, campaign in campaigns.items()
    }
    for agents in (dict.fromkeys(campaigns, Planner()), dict.fromkeys(campaigns, Pid()), trained):
        results = [
            replay(campaign, agents[id(campaign)], share, make_capped_protocol(campaign, share))
            for campaign, share in runs
        ]
        overruns = [result["cpc"] / result["max_cpc"] - 1 for result in results]
        score = np.mean([result["share_of_optimum"] for result in results])
        label = f"cap at {tightness}, delay {delay}"
        report(
            f"{label}: {results[0]['agent']} {score:.3f}, from {min(overruns):+.1%} to {max(overruns):+.1%} of the cap"
        )
        assert max(overruns) <= 0.02


def test_delay_lowers_scores_and_sac_beats_bslb(runs, report, full):
    for agent in (Planner(), Pid(), Bslb()):
        scores = {delay: replay_shares(runs, agent, make_protocol(delay=delay)).mean() for delay in (1, 3, 10)}
        report(f"{agent.name}: " + ", ".join(f"delay {delay} {score:.3f}" for delay, score in scores.items()))
        assert scores[10] < scores[1] if full else min(scores.values()) > 0.5

    delayed = make_protocol(delay=3)
    sac = Sac() if full else Sac(updates=1)
    sac_shares = [
        replay_shares(runs[start : start + 6], sac.trained(runs[start][0], delayed, 0), delayed)
        for start in range(0, len(runs), 6)
    ]
    report(f"sac: delay 3 {np.mean(sac_shares):.4f}")
    assert np.mean(sac_shares) > replay_shares(runs, Bslb(), delayed).mean() or not full


def test_policy_from_simulated_data_transfers_to_real_logs(runs, report, full):
    campaigns = [load_campaign(name, source="simulated") for name in (CAMPAIGNS if full else ["2997"])]
    score = replay_shares(runs, from_policy(train(Sac() if full else Sac(updates=1), campaigns))).mean()
    report(f"sac trained on the simulated campaigns alone: {score:.3f} (target at least 0.96)")
    assert score >= (0.96 if full else 0.9)


@pytest.mark.slow
def test_lookalike_variants_win_clicks(report, real_data, full):
    from rtbcore.data import import_campaign, open_campaign

    import_campaign(real_data / "featured.csv", name="featured")
    groups = {"featured.csv": [with_pctr(open_campaign("featured"))]}
    if full:
        groups["the nine simulated campaigns"] = [load_campaign(name, features=True) for name in CAMPAIGNS]
    for name, campaigns in groups.items():
        campaigns = [with_lookalike(campaign) for campaign in campaigns]
        for kind in (Planner, Sac) if full and len(campaigns) == 1 else (Planner,):
            variants = None, "zscore", "minmax"
            clicks = {
                variant: sum(replay(campaign, kind(lookalike=variant))["clicks"] for campaign in campaigns)
                for variant in variants
            }
            report(f"{kind.name}'s clicks by lookalike on {name}: {clicks}")
            assert min(clicks.values()) > 0
