"""Tests of corrupt and oversized files."""

import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from learners.bandits.ad_files import read_ads
from rtbcore import InputError
from rtbcore.data import Reading, read_log
from rtbcore.data.logs import builder
from rtbcore.data.tables import sources

ROW = b"0 70 0.002\n"
FRAME = pd.DataFrame({"click": [0, 1] * 4, "price": 1234, "pctr": 0.5, "site": list("abcabcab"), "tags": "1,2"})


def make_zip(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def make_parquet(**options):
    table = pa.table(FRAME.astype({"site": "category"})).replace_schema_metadata()
    parquet.write_table(table, content := io.BytesIO(), compression=None, write_statistics=False, **options)
    return content.getvalue()


def make_ipinyou_row(timestamp):
    return b"\t".join([b"0", b"4", b"0", b"id", timestamp, *[b"1"] * 22]) + b"\n"


INVALID_FILES = {
    "rows.txt.gz": (lambda: gzip.compress(ROW * 400_000), "200 times its size"),
    "blank.txt.gz": (lambda: gzip.compress(ROW + b"\n" * 2**22), "200 times its size"),
    "mac.txt.gz": (lambda: gzip.compress(b"0 70 0.002\r" * 400_000), "200 times its size"),
    "zeros.parquet.gz": (lambda: gzip.compress(bytes(2**22)), "200 times its size"),
    "rows.zip": (lambda: make_zip({"a.txt": ROW * 400_000}), "200 times its size"),
    "many.zip": (lambda: make_zip({f"{n}/a.txt": "" for n in range(10_001)}), "more than 10,000 files"),
    "name.zip": (lambda: make_zip({"é.txt": ROW}).replace("é".encode(), b"\xff\xff"), "cannot be read"),
    "long.csv": (lambda: b"click,price,a\n0,1,a\n0,1," + b"a" * 2**17 + b"\n0,1,a\n", "a line is longer"),
    "hole.csv": (lambda: b"click,price,a\n" + b"0,1,a\n" * 200_000 + b"0,1,\0\0\0\0\0\0a\n", "zero bytes"),
    "first.txt": (lambda: b"0x70 0.002\n" + ROW, "line 1: expected 3"),
    "first.log.txt": (
        lambda: b"x" + make_ipinyou_row(b"n/a").replace(b"\t1", b"\ta", 15) + make_ipinyou_row(b"20130606000104828"),
        "line 1: the click is 'x0'",
    ),
    "name.parquet": (lambda: make_parquet().replace(b"site", b"\xffite"), "cannot be read"),
    "page.parquet": (lambda: make_parquet(write_page_checksum=True).replace(b"\xd2\4\0", b"\xd3\4\0"), "checksum"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_log_with_invalid_file_raises_with_cause(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sources, "UNCHECKED_BYTES", 2**21)
    make_content, message = INVALID_FILES[name]
    (tmp_path / name).write_bytes(make_content())
    with pytest.raises(InputError, match=message):
        read_log(tmp_path / name, Reading(features=True, needs_pctr=False))


@pytest.mark.slow
def test_parquet_bit_flip_raises_or_keeps_row_count(tmp_path):
    original = make_parquet()
    path = tmp_path / "a.parquet"
    error_count = 0
    for offset in range(400):  # the pages
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 2]) + original[offset + 1 :])
        try:
            assert len(read_log(path, Reading(features=True))) == len(FRAME)
        except InputError:
            error_count += 1
    assert error_count


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_read_log_above_max_rows_raises(tmp_path, monkeypatch, extension):
    path = tmp_path / f"a.{extension}"
    getattr(FRAME, f"to_{extension}")(path)
    monkeypatch.setattr(builder, "MAX_ROWS", 8)
    assert len(read_log(path)) == 8
    monkeypatch.setattr(builder, "MAX_ROWS", 7)
    with pytest.raises(InputError, match="more than 7 rows"):
        read_log(path)


@pytest.mark.parametrize("newline", [b"\n", b"\r"])
def test_compressed_log_of_several_blocks_is_read_completely(tmp_path, monkeypatch, newline):
    monkeypatch.setattr(sources, "UNCHECKED_BYTES", 0)
    text = b"".join(b"0 %d 0.002%s" % (price, newline) for price in range(200_000))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text, 1))
    assert np.array_equal(read_log(tmp_path / "a.txt.gz").price, np.arange(200_000))


def test_newline_in_cell_keeps_decimal_mark(tmp_path):
    (tmp_path / "a.csv").write_text('a,click,price,pctr,site,tags\nb,0,1.5,0.25,"x\ny","1,2"\n')
    log = read_log(tmp_path / "a.csv")
    assert (log.cost, log.scale) == (15, 10)


def test_null_list_with_underlying_values_has_no_tags():
    lists = pa.ListArray.from_arrays([0, 1, 3, 4], list("abcd"), mask=pa.array([False, True, False]))
    log = read_log(FRAME[:3].assign(tags=pd.arrays.ArrowExtensionArray(lists)), Reading(features=True))
    assert log.features["tags"].offsets.tolist() == [0, 1, 1, 2]


def test_read_ads_with_one_long_item_uses_little_memory(tmp_path):
    (tmp_path / "a.csv").write_text("item,click,propensity\n" + "a" * 10_000 + ",0,0.5\n" + "b,1,0.5\n" * 999)
    data = read_ads(tmp_path / "a.csv")
    assert data.click.sum() == 999 and data.item.nbytes < 100_000
