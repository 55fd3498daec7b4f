import click
import pytest

TWO_ADS_COMMAND = (
    "ads",
    "--ctr",
    "1%,0.2",
    "--agent",
    "thompson,UCB",
    "--impressions",
    500,
    "--runs",
    5,
    "--set",
    "c=0.5",
)


def test_ads_setting_applies_only_to_agents_with_parameter(rtb):
    document = rtb(*TWO_ADS_COMMAND, "--json").json
    thompson, ucb = document["agents"]
    assert document["source"] == "simulated"
    assert "c" not in thompson["params"]
    assert ucb["params"]["c"] == 0.5
    assert thompson["clicks"] == pytest.approx(100 - thompson["regret"], abs=15)


def test_ads_simulated_rates_label_all_tables_and_plot(rtb, tmp_path):
    output = rtb(*TWO_ADS_COMMAND, "--plot", tmp_path / "a.svg").out
    titles = [line for line in output.splitlines() if line.startswith("Ads of")]
    assert len(titles) == 3
    assert all("SIMULATED" in title for title in titles)
    assert "SIMULATED" in (tmp_path / "a.svg").read_text()


def test_ads_out_of_range_value_fails(rtb):
    assert "between 0 and 1" in rtb("ads", "--ctr", "0.1,2", fails=True).err
    assert "--drift must be" in rtb("ads", "--scenario", "normal", "--drift", 11, fails=True).err


def test_ads_thompson_on_kaggle_table_converges_to_ad_5(rtb, real_data):
    document = rtb("ads", "--log", real_data / "ads/Ads_CTR_Optimisation.csv", "--agent", "thompson", "--json").json
    best = max(document["agents"][0]["ads"], key=lambda ad: ad["impressions"])
    assert (best["ad"], best["rate"]) == ("Ad 5", 0.2695)
    assert best["impressions"] > 8000


def test_ads_random_agent_on_random_log_estimates_logged_ctr(rtb, real_data):
    document = rtb("ads", "--log", real_data / "ads/open-bandit-random.csv.gz", "--agent", "random", "--json").json
    assert document["agents"][0]["snips"]["ctr"] == pytest.approx(0.0046, rel=0.2)


@pytest.fixture
def counts_file(tmp_path):
    path = tmp_path / "totals.csv"
    path.write_text("ad_id,impressions,clicks\nx,9000,90\ny,4000,60\nz,700,14\n")
    return path


def test_ads_counts_report_estimates_and_verdict(rtb, counts_file):
    document = rtb("ads", "--log", counts_file, "--json").json
    assert {ad["ad"]: ad["ctr"] for ad in document["ads"]} == {"x": 0.01, "y": 0.015, "z": 0.02}
    assert document["ads"][0]["estimate"] == pytest.approx(0.0173, abs=0.0005)
    assert (document["leader"], document["decided"]) == ("z", False)
    assert 'The test is not decided: "z"' in rtb("ads", "--log", counts_file).out


def test_ads_impression_log_with_column_mapping_finds_best_ad(rtb, tmp_path):
    (tmp_path / "ab.csv").write_text("side,bought\n" + "0,0\n1,1\n1,0\n" * 100)
    result = rtb("ads", "--log", tmp_path / "ab.csv", "--column", "ad=side", "--column", "click=bought")
    assert 'The test is decided: "1" is the best ad' in result.out
    assert "Columns: ad=side, click=bought." in result.err


def test_ads_single_ad_or_zero_impressions_is_ranked(rtb, counts_file):
    counts_file.write_text("ad,impressions,clicks\nx,900,9\n")
    assert '"x" is the only ad' in rtb("ads", "--log", counts_file).out
    counts_file.write_text("ad,impressions,clicks\nx,900,9\nnew,0,0\n")
    document = rtb("ads", "--log", counts_file, "--json").json
    assert [(ad["ad"], ad["ctr"]) for ad in document["ads"]] == [("x", 0.01), ("new", None)]


def test_ads_options_on_counts_are_applied_or_rejected(rtb, counts_file):
    assert "need an --agent" in rtb("ads", "--log", counts_file, "--runs", 5, fails=True).err
    assert "fit_prior" in rtb("ads", "--log", counts_file, "--set", "c=1", fails=True).err
    assert rtb("ads", "--log", counts_file, "--set", "fit_prior=true", "--json").json["prior"]["fitted"]
    assert "SIMULATED continuation" in rtb("ads", "--log", counts_file, "--agent", "ucb", "--runs", 3).out


def test_ads_many_ads_truncate_table_but_not_json(rtb, counts_file):
    counts_file.write_text("ad,impressions,clicks\n" + "".join(f"ad{ad},500,{ad}\n" for ad in range(50)))
    assert "(30 more)" in rtb("ads", "--log", counts_file).out
    assert len(rtb("ads", "--log", counts_file, "--json").json["ads"]) == 50


@pytest.mark.slow
def test_ads_names_with_markup_are_escaped(rtb, counts_file, tmp_path):
    counts_file.write_text("ad,impressions,clicks\n<script>\x1b[2J,900,90\n$\\bad{$,900,9\n")
    output = rtb("ads", "--log", counts_file, "--plot", tmp_path / "a.svg", "--report", tmp_path / "a.html").out
    assert "<script>\\x1b[2J" in output
    assert "&lt;script&gt;" in (tmp_path / "a.html").read_text()
    assert "<script>" not in (tmp_path / "a.html").read_text()
    assert "$\\bad{$" in (tmp_path / "a.svg").read_text().replace("\\$", "$")


def test_ads_low_ranked_highest_estimate_is_shown(rtb, counts_file):
    uncertain_rows = "".join(f"ad{ad},100,3\n" for ad in range(25))
    counts_file.write_text(f"ad,impressions,clicks\n{uncertain_rows}steady,100000,4500\n")
    assert rtb("ads", "--log", counts_file, "--json").json["ads"][-1]["ad"] == "steady"
    assert "\nsteady " in rtb("ads", "--log", counts_file).out


def test_ads_table_in_80_column_terminal_splits_no_word_or_number(rtb, counts_file, monkeypatch):
    unwrapped_words = rtb("ads", "--log", counts_file).out.replace("─", "").split()
    monkeypatch.setenv("FORCE_COLOR", "1")  # Rich then treats the output as a terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    output = click.unstyle(rtb("ads", "--log", counts_file).out)
    assert "probability of being best" not in output
    assert sorted(output.replace("─", "").split()) == sorted(unwrapped_words)


CAMPAIGN_REPORT = """Campaign,Ad ID,Ad name,Impressions,Conversions,Cost
cold,1,video,36000,205.5,400
cold,2,static,4000,14,100
warm,1,video,4000,174,100
warm,2,static,36000,1070,2000
"""


def test_ads_report_with_breakdown_shows_adjusted_winner_totals_and_cost(rtb, counts_file):
    counts_file.write_text(CAMPAIGN_REPORT)
    document = rtb("ads", "--log", counts_file, "--json").json
    assert (document["adjusted_for"], document["metric"], document["decided"]) == (["Campaign"], "Conversions", True)
    leader = document["ads"][0]
    assert (leader["ad"], leader["name"], leader["clicks"], leader["cost"]) == ("1", "video", 379.5, 500)
    assert leader["cost_per_action"] == pytest.approx(500 / 379.5)
    output = rtb("ads", "--log", counts_file).out
    assert "clicks" not in output
    assert '"1 (video)" has the lowest cost per action' in output


def test_ads_by_column_ranks_each_group(rtb, counts_file):
    counts_file.write_text(CAMPAIGN_REPORT)
    groups = rtb("ads", "--log", counts_file, "--by", "campaign", "--json").json["groups"]
    assert [(group["name"], group["ads"][0]["impressions"]) for group in groups] == [("cold", 36000), ("warm", 4000)]
    assert "no column 'site'" in rtb("ads", "--log", counts_file, "--by", "site", fails=True).err


def test_ads_on_disjoint_days_get_no_verdict(rtb, counts_file):
    counts_file.write_text("day,ad,impressions,clicks\n1,x,9000,900\n2,x,9000,910\n3,y,9000,90\n4,y,9000,80\n")
    document = rtb("ads", "--log", counts_file, "--json").json
    assert (document["leader"], document["decided"]) == (None, False)
    assert "There is no verdict" in rtb("ads", "--log", counts_file).out
