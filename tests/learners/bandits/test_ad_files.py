import gzip

import pandas as pd
import pytest

from learners.bandits.ad_files import read_ads
from rtbcore.data.tables import sources
from rtbcore.utils.errors import InputError


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,0\n0,0\n",
        "\ufeffMy ads\r\n\r\na;b\r\nTRUE; 0\r\n;\r\n0,0;no\r\n",
        ",a,b\n0,1,0\n1,0,0",
        "a  b\n1  0\n0 0\n",
    ],
)
def test_read_ads_click_table_in_any_dialect_gives_same_clicks(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, newline="")
    table = read_ads(tmp_path / "t.csv")
    assert (table.labels, table.clicks.tolist()) == (["a", "b"], [[1, 0], [0, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,0\n\n0,2\n", "line 4: the cell in column 2 ('b') is '2'"),
        ("a,b\n1,0\n0\n", "line 3"),
        ("a,b\n1,0\n0,1,1\n", "line 3"),
        ("Item;Click;Propensity\nx;0;0,5\ny;1;0\n", "line 3: the propensity is '0'"),
        ("side,click\n1,0\n0,1\n", "no ad column (it has click, side); name one with --column ad=NAME"),
        ("variant,bought\n1,0\n0,1\n", "--column click=NAME"),
        ("who,what\nx,0\ny,1\n", "--column ad=NAME"),
        ("ad,item,click\nx,a,0\n", "'ad' and 'item' could both be"),
        ("ad,impressions,clicks\nx,10,1\nx,,1\n", "line 3: the row has clicks, but its impressions are missing"),
        ("ad,impressions,clicks\nx,10,NaN\n", "line 2: the clicks are 'NaN'"),
        ("ad,impressions,clicks\nx,10,\ny,10,\n", "column of clicks is empty"),
        ("ad,click\nx,0\ny,7\n", "line 3: the click is '7'"),
        ("ad,impressions,clicks\nx,10,11\n", "ads with more clicks than impressions ('x')"),
        ("ad id,impressions,clicks\n1.2E+17,10,1\n1.2E+17,9,1\n", "rounded the ad ids"),
        ("ad,clicked_at\nx,2025-03-01\ny,maybe\n", "line 3: the click is 'maybe'"),
        ("ad,impressions,clicks\nx,10,1\nx,-5,0\n", "line 3: the impressions are '-5'"),
        ("ad,impressions,clicks\nx,10,-1\n", "line 2: the clicks are '-1'"),
        ("ad,impressions,clicks\nx,10,0.1\n", "whole number"),
        ("ad,impressions,clicks\nx,10,1\n,7,1\n", "line 3: the ad is missing"),
        ("ad,impressions,clicks\nx,10,1\ny,20,3\nRazem,30,4\n", "line 4: 'Razem' has the sums"),
        ("ad,impressions,clicks\nx,0,0\n", "no ad has an impression"),
        ("ad,impressions,clicks\n", "no rows"),
        ("", "the file is empty"),
    ],
)
def test_ads_command_with_invalid_file_reports_cause(rtb, tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    assert message in rtb("ads", "--log", tmp_path / "t.csv", fails=True).err


@pytest.mark.parametrize("block_bytes", [40, 2**21])
def test_read_ads_with_any_block_size_gives_same_rows_and_line_numbers(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(sources, "BLOCK_BYTES", block_bytes)
    path = tmp_path / "log.csv"
    # The second row omits its last cell, and the header is repeated, as in concatenated files.
    text = 'item;click;propensity;note\na;0;0,1;"two\nlines"\nb;yes;1,000\n' * 20
    path.write_text(text)
    log = read_ads(path)
    assert [log.labels[item] for item in log.item] == ["a", "b"] * 20
    assert log.click.tolist() == [0, 1] * 20
    assert log.propensity.tolist() == pytest.approx([0.1, 1] * 20)

    path.write_text(text + "a;2;0,5\n")
    with pytest.raises(InputError, match="line 81: the click is '2'"):
        read_ads(path)
    path.write_text(text + ";0;0,5\n")
    with pytest.raises(InputError, match="line 81: the ad is missing"):
        read_ads(path)


@pytest.mark.parametrize(
    "text",
    [
        "ad_id,impressions,clicks\nx,9000,90\ny,4000,60\n",
        'Ad report\nAd\tClicks\tImpressions\tCTR\nx\t90\t"9,000"\t1%\ny\t60\t"4,000"\t1.5%\nTotal\t150\t"13,000"\t1%\n',
        "Ad clicks\n\nAD NAME;Impr.;Clicks (all)\nx;9.000;90\ny;4 000;60,00\nGesamt;13.000;150\n",
        "ad,impressions,clicks\nx,9000.000,90.000\ny,4000.000,60.000\n",
        "day,ad,views,clicks\n1,x,5000,90\n1,y,4000,60\n2,x,4000,\n(c) The platform\n",
        "Status,Ad,Impr.,Clicks\non,x,9000,90\non,y,4000,60\nTotal: Account, --,99000,700\n",
        "Ad name,Impressions,Link clicks\n,13000,150\nx,9000,90\ny,4000,60\n",
        "ad,impressions,clicks\nx,4000,40\nx,5000,50\nx Total,9000,90\ny,4000,60\ny Total,4000,60\nAll ads,13000,150\n",
        "ad,device,impressions,clicks\nx,Alle,9000,90\nx,a,5000,50\nx,b,4000,40\ny,Alle,4000,60\ny,a,1,0\ny,b,3999,60\n",
        "ad,device,impressions,clicks\nx,All,9000,90\nx,a,9000,90\ny,All,4000,60\n",
        "day,ad,impressions,clicks\n1,x,5000,50\n1,y,1000,9\n1,Razem,6000,59\n2,x,4000,40\n2,y,3000,51\n2,Razem,7000,91\n",
        "Ad name,Headline 1,Impr.,Clicks (all),Link clicks\nx,a,9000,500,90\n,y,4000,500,60\n",
        "Ad,Impr.,Interactions,Conversions\nx,9000,90,1.5\ny,4000,60,2\nlate,0,2,0\n",
        "Ad ID,Ad name,Impr.,Clicks\n1.2E+17,x,9000,90\n1.2E+17,y,4000,60\n",
        "ad,day,impressions,clicks\nx,1,9000,90\ny,1,4000,60\nx,Total,9000,90\ny,Total,4000,60\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_read_ads_platform_report_gives_counts_without_totals(tmp_path, text, encoding):
    (tmp_path / "r.csv").write_text(text, encoding=encoding)
    assert read_ads(tmp_path / "r.csv") == {"x": (9000, 90), "y": (4000, 60)}


def test_read_ads_with_total_in_ad_name_keeps_ad(tmp_path):
    (tmp_path / "r.csv").write_text("ad,impressions,clicks\nx,90,9\nSummer,90,9\nTotal Gym,40,6\n")
    assert read_ads(tmp_path / "r.csv") == {"x": (90, 9), "Summer": (90, 9), "Total Gym": (40, 6)}


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("variant,click\n0,0\n1,1\n0,1\n", {}),
        ("Ad ID;Ad name;Clicked\n0;a;no\n1;a;yes\n0 ;a;TRUE\n", {}),
        ("user_id,group,converted\n7,0,0\n8,1,1\n9,0,1\n", {}),
        ("side,bought\n0,0\n1,1\n0,1\n", {"ad": "Side", "click": "bought"}),
        ("ad,clicked_at\n0,\n1,2025-03-01 10:00\n0,1/3/2025\n", {}),
        ("ad,click\n0,\n1,1\n0,1\n", {}),
        ("0,u,0\n1,v,1\n1,w,0\n", {"ad": 3, "click": 1}),
        ("item,click,propensity\n0,0,.5\n1,1,.5\n0,1,.5\n", {"propensity": ""}),
    ],
)
def test_read_ads_log_without_propensities_sums_counts_by_ad(tmp_path, text, columns):
    (tmp_path / "log.csv").write_text(text)
    assert read_ads(tmp_path / "log.csv", columns) == {"0": (2, 1), "1": (1, 1)}


@pytest.mark.parametrize("extra_columns", [{}, {"impressions": 1}])
def test_read_ads_directory_of_mixed_formats_sums_all_files(tmp_path, extra_columns):
    frame = pd.DataFrame({"ad": [7, 8, 7], "click": [0, 1, 1], "site": "a"} | extra_columns)
    frame.to_parquet(tmp_path / "day1.parquet")
    frame.to_json(tmp_path / "day2.jsonl", orient="records", lines=True)
    (tmp_path / "day3.csv.gz").write_bytes(gzip.compress(frame.to_csv().encode()))
    assert read_ads(tmp_path) == {"7": (6, 3), "8": (3, 3)}


def test_read_ads_directory_of_mixed_schemas_raises(tmp_path):
    (tmp_path / "day1.csv").write_text("ad,click\nx,1\n")
    (tmp_path / "day2.csv").write_text("ad,click,propensity\nx,1,1\n")
    with pytest.raises(InputError, match="counts and a log with propensities"):
        read_ads(tmp_path)


@pytest.mark.parametrize(
    ("names", "encoding"), [("Кот Дом Лес", "cp1251"), ("thé thè thê", "latin-1"), ("猫 犬 鳥", "shift-jis")]
)
def test_read_ads_with_legacy_encoding_keeps_names_distinct(tmp_path, names, encoding):
    rows = "".join(f"{name},0,0.3\n" for name in names.split())
    (tmp_path / "log.csv").write_text("item,click,propensity\n" + rows * 2, encoding=encoding)
    assert read_ads(tmp_path / "log.csv").item.tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_read_ads_click_table_with_numeric_and_text_blocks_keeps_row_order(tmp_path, monkeypatch, line_end):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 40)
    clicks = [[row % 2, row % 3 // 2, row % 5 // 4] for row in range(60)]
    lines = ["a,b,c", *(",".join(map(str, row)) for row in clicks), ""]
    lines[30] = lines[30].replace("1", "yes")
    (tmp_path / "t.csv").write_text(line_end.join(lines), newline="")
    assert read_ads(tmp_path / "t.csv").clicks.tolist() == clicks
    lines[50] = "0,3,1"
    (tmp_path / "t.csv").write_text(line_end.join(lines), newline="")
    with pytest.raises(InputError, match=r"line 51: the cell in column 2 \('b'\) is '3'"):
        read_ads(tmp_path / "t.csv")


@pytest.mark.parametrize("header", ["ad,click", "ad,impressions,clicks"])
def test_read_ads_with_equivalent_unicode_names_merges_them(tmp_path, header):
    ones = ",1" * header.count(",")
    (tmp_path / "t.csv").write_text(f"{header}\nLe caf\u00e9{ones}\nLe\u00a0cafe\u0301{ones}\n", encoding="utf-8")
    assert read_ads(tmp_path / "t.csv") == {"Le caf\u00e9": (2, 2)}
