import bz2
import gzip
import json
import lzma

import numpy as np
import pytest

from rtbcore.data import read_log, read_summary
from rtbcore.data.tables import sources
from rtbcore.utils.errors import InputError

CANONICAL_TEXT = "0 70 0.002\n1 6 0.25\n0 0 1e-5\n"
SUMMARY = {"imp_train": 10, "clk_train": 2, "cost_train": 16, "price_counter_train": [0, 4, 6]}


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="log.txt"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def assert_canonical_log(log):
    assert (log.click.tolist(), log.price.tolist(), log.scale) == ([0, 1, 0], [70, 6, 0], 1)
    assert log.pctr.tolist() == np.float32([0.002, 0.25, 1e-5]).tolist()
    assert (log.pctr.dtype, log.price.dtype, log.click.dtype) == (np.float32, np.uint16, np.uint8)


DIALECT_SAMPLES = {
    "spaces": CANONICAL_TEXT,
    "tabs": CANONICAL_TEXT.replace(" ", "\t"),
    "commas": CANONICAL_TEXT.replace(" ", ", "),
    "decimal comma": CANONICAL_TEXT.replace(" ", ";").replace(".", ","),
    "decimal comma and spaces": CANONICAL_TEXT.replace(".", ","),
    "quoted decimal comma": '0,70,"0,002"\n1,6,"0,25"\n0,0,"0,00001"\n',
    "aligned": "  0   70  0.002 \n  1 \t  6   0.25\n  0    0   1e-5",
    "windows": "\ufeff" + CANONICAL_TEXT.replace("\n", "\r\n"),
    "old mac": CANONICAL_TEXT.replace("\n", "\r"),
    "empty rows": "\n0,70,0.002\n,,\n1,6,0.25\n  \n0,0,1e-5\n\n",
    "empty columns": ",0,70,0.002,\n,1,6,0.25\n,0,0,1e-5,,\n",
    "title": "Campaign 2997\n\n" + CANONICAL_TEXT,
    "latin-1 title": b"Ench\xe8res\n" + CANONICAL_TEXT.encode(),
    "header": "Report;;\nPCTR;Market Price (fen);Click\n0.002;70;0\n0.25;6;1\n1e-5;0;0\n",
    "numpy": "# click price theta\n0.0e+00 7.0e+01 2e-3\n1.0e+00 6.0e+00 2.5e-1\n0.0e+00 0.0e+00 1e-5\n",
    "pandas": ",click,price,pctr\n0,False,70.0,0.002\n1,True,6.0,0.25\n2,False,0.0,1e-05\n",
    "joined files": "click price pctr\n0 70 0.002\nclick price pctr\n1 6 0.25\n0 0 1e-5\n",
    "per cent": "0,70,0.2%\n1,6,25%\n0,0,0.001%\n",
    "other columns": 'site,click,price,pctr\n"a,\nb",0,70,0.002\n5" tv,1,6,0.25\n,0,0,1e-5\n',
}


@pytest.mark.parametrize("dialect", DIALECT_SAMPLES)
def test_read_log_in_any_dialect_returns_same_log(write_file, dialect):
    assert_canonical_log(read_log(write_file(DIALECT_SAMPLES[dialect])))


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_compressed_file_is_read_unless_truncated(write_file, suffix, module):
    compressed = module.compress(CANONICAL_TEXT.encode())
    assert_canonical_log(read_log(write_file(compressed, f"log.{suffix}")))
    with pytest.raises(InputError, match=f"log.{suffix}: cannot be read"):
        read_log(write_file(compressed[:-9], f"log.{suffix}"))


@pytest.mark.parametrize(
    ("prices", "ticks", "scale"),
    [
        (["0.07", "1.1", "3"], [7, 110, 300], 100),
        (["0.30000000000000004", "2.50"], [3, 25], 10),
        (["0.000070", "0.000123"], [70, 123], 10**6),
        (["0.1234567894", "5"], [123456789, 5 * 10**9], 10**9),
        (["999999999999999", "1"], [999999999999999, 1], 1),
        (["1,207.5", "1 000", "2,000,000"], [12075, 10000, 20000000], 10),
    ],
)
def test_prices_convert_to_exact_ticks(write_file, prices, ticks, scale):
    log = read_log(write_file("click\tprice\tpctr\n" + "".join(f"0\t{price}\t0.1\n" for price in prices)))
    assert (log.price.tolist(), log.scale) == (ticks, scale)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("click price pctr\n", "a header but no auctions"),
        ("hello\n", "the header has no click column"),
        (CANONICAL_TEXT.encode("utf-16-le"), "not UTF-8"),
        (CANONICAL_TEXT + "\n0 5\n", "line 5: expected 3 values but found 2"),
        (CANONICAL_TEXT + "0 5 0.1 9\n", "line 4: expected 3 values but found 4"),
        ("0 5\n" + CANONICAL_TEXT, "line 1: expected 3 values"),
        ("x 5 0.1\n" + CANONICAL_TEXT, "line 1: the click is 'x'"),
        ("NA NA 0.1\n" + CANONICAL_TEXT, "line 1: the click is 'NA'"),
        ("0,5,0,1\n", "line 1: .* needs a header"),
        (CANONICAL_TEXT + "0 -5 0.1\n0 5\n", "line 4: the price is '-5'"),
        (CANONICAL_TEXT + '0 -5 0.1\n0 5 "0.1\n', "line 4: the price is '-5'"),
        (CANONICAL_TEXT + "0 1e16 0.1\n", "line 4: the price is '1e16'"),
        (CANONICAL_TEXT + "0 5 nan\n", "line 4: the pCTR is 'nan'"),
        (CANONICAL_TEXT + "0 5 1.0001\n", "line 4: the pCTR .* between 0 and 1"),
        (CANONICAL_TEXT + "0.5 5 0.1\n", "line 4: the click is '0.5', but must be 0 or 1"),
        (CANONICAL_TEXT + "0 5 \x1b[2J\n", r"line 4: the pCTR is '\\x1b"),
        ("0,5,0.1\n0,,0.1\n", "line 2: the price is missing"),
        ("0\t1,234\t0.1\n", "line 1: the price is '1,234', but this file's decimal mark is '.'"),
        ("0;1.234;0,1\n", "line 1: the price is '1.234', but this file's decimal mark is ','"),
        ("click,score,price\n0,0.1,0.5\n", "line 1: the header has no pCTR column"),
        ("y,p,z\n0,0.1,0.5\n", "line 1: the header has no click column"),
        ("click,paid,pctr\n0,5,0.5\n", 'name one with `columns={"price": NAME}`'),
        ("click,price,payprice,pctr\n0,1,2,0.1\n", "line 1: 'price' and 'payprice' could both be"),
        ('click,price,pctr,site\n0,1,0.1,"a\n0,2,0.1,b\n', "line 2: a quote is misplaced or never closed"),
        pytest.param("0 1e15 0.1\n" * 5000, r"sum to more than 2\*\*62", id="huge sum"),
        pytest.param("7" * 5_000_000, "a line is longer than", id="no line ends"),
    ],
)
def test_malformed_file_raises_with_path_line_and_cause(write_file, content, message):
    with pytest.raises(InputError, match=f"log.txt: .*{message}"):
        read_log(write_file(content))


def test_read_log_with_invalid_path_raises(tmp_path, write_file):
    with pytest.raises(InputError, match="absent.txt: cannot be read: No such file"):
        read_log(tmp_path / "absent.txt")
    with pytest.raises(InputError, match="holds no files"):
        read_log(tmp_path)
    with pytest.raises(InputError, match="only be the training part"):
        read_log(write_file(json.dumps(SUMMARY), "info.json"))


@pytest.mark.parametrize("block_bytes", [30, 47, 256])
def test_block_size_changes_neither_rows_nor_line_numbers(write_file, monkeypatch, block_bytes):
    monkeypatch.setattr(sources, "BLOCK_BYTES", block_bytes)
    rows = [f'0,{i},0.5,"two\nlines"\n' if i % 7 == 6 else f"0,{i},0.5,x\n" for i in range(100)]
    content = "click,price,pctr,note\n" + "".join(rows) + "\n" * 300 + "1,0.5,0.5,x\n"
    assert read_log(write_file(content)).price.tolist() == [*range(0, 1000, 10), 5]
    with pytest.raises(InputError, match="line 417: the price is '-1'"):
        read_log(write_file(content + "0,-1,0.5,x\n"))


def test_read_summary_returns_totals_and_scale(write_file):
    summary = read_summary(write_file("\ufeff" + json.dumps(SUMMARY), "info.json"))
    assert (summary.auctions, summary.clicks, summary.cost, summary.scale) == (10, 2, 16, 1)
    assert summary.price_counts.tolist() == [0, 4, 6]
    summary = read_summary(write_file('{"imp_train": 3, "clk_train": 0, "cost_train": 1.25}', "info.json"))
    assert (summary.cost, summary.scale, summary.price_counts) == (125, 100, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("{\n,", "not valid JSON.* line 2"),
        ("[]", "expected a JSON object"),
        ('{"imp_train": 1}', "no clk_train"),
        (json.dumps(SUMMARY | {"imp_train": 1}), "at least clk_train"),
        (json.dumps(SUMMARY | {"clk_train": 1.5}), "whole number"),
        (json.dumps(SUMMARY | {"cost_train": float("nan")}), "cost_train is NaN"),
        (json.dumps(SUMMARY | {"price_counter_train": [1, -1]}), "price_counter_train must list"),
    ],
)
def test_read_summary_with_invalid_json_raises(write_file, content, message):
    with pytest.raises(InputError, match=f"info.json: .*{message}"):
        read_summary(write_file(content, "info.json"))


def test_real_files_match_published_counts(real_data):
    log = read_log(real_data / "rlb/2997/test.theta.txt")
    assert (log.auctions, log.clicks, log.cost) == (156_063, 530, 8_617_148)
    summary = read_summary(real_data / "rlb/2997/info.json")
    assert (summary.auctions, summary.clicks, summary.cost) == (312_437, 1_386, 19_689_072)
    sample = real_data / "samples/3358.theta.txt"
    assert np.array_equal(read_log(sample).pctr, np.loadtxt(sample)[:, 2].astype(np.float32))


def test_columns_with_different_decimal_marks_are_read(tmp_path):
    (path := tmp_path / "mixed.csv").write_text("click;price;pctr\n0;0,62;3.9e-05\n1;12,5;0.25\n")
    log = read_log(path)
    assert (log.price.tolist(), log.scale, log.pctr[1]) == ([62, 1250], 100, 0.25)
