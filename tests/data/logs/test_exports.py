"""Tests of what real exports need: other delimiters, nulls, click counts, micros, time formats and bad rows."""

import pytest

from rtbcore import InputError
from rtbcore.data import Reading, read_log


@pytest.fixture
def read_text(tmp_path):
    def read(text, **options):
        (tmp_path / "log.txt").write_text(text)
        return read_log(tmp_path / "log.txt", Reading(features=True, **options))

    return read


def test_pipes_nulls_and_click_counts_are_read(read_text):
    log = read_text("click|price|pctr|floor|site\n2|10|0.1|\\N|a\n0|20|0.2|5|\\N\n1|30|0.3|5|a\n")
    assert (log.click.tolist(), log.price.tolist(), log.floor.tolist()) == ([1, 0, 1], [10, 20, 30], [0, 5, 5])
    assert log.features["site"][1] == 0


def test_log_without_click_column_has_unknown_clicks(read_text):
    assert not read_text("price,pctr\n10,0.1\n").facts.has_clicks


def test_money_named_as_micros_needs_the_option(read_text):
    text, columns = "click,cost_micros,pctr,floor\n0,70000,0.1,10000\n", {"price": "cost_micros"}
    with pytest.raises(InputError, match="micros=True"):
        read_text(text, columns=columns)
    log = read_text(text, columns=columns, micros=True, per_impression=True)
    assert (log.price[0] / log.scale, log.floor[0] / log.scale) == (70, 10)


def test_ambiguous_date_needs_a_time_format(read_text):
    text = "click,price,pctr,time\n0,1,0.1,01/02/1970 00:00\n"
    with pytest.raises(InputError, match="time_format="):
        read_text(text)
    assert read_text(text, time_format="%m/%d/%Y %H:%M").time.tolist() == [86_400_000]
    assert read_text(text, time_format="%d/%m/%Y %H:%M").time.tolist() == [31 * 86_400_000]


def test_max_bad_rows_skips_and_counts_up_to_its_limit(read_text):
    text = "click,price,pctr\n0,1,0.1\n0,x,0.1\n0,3,0.1\n0,4\n0,5,0.1,9\n1,6,0.1\n"
    notes = []
    assert read_text(text, max_bad_rows=3, note=notes.append).price.tolist() == [1, 3, 6]
    assert "Skipped 3 malformed rows" in notes[-1] and "line 3" in notes[-1]
    with pytest.raises(InputError, match=r"line 3: .*max_bad_rows=2"):
        read_text(text, max_bad_rows=2)
