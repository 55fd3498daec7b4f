"""Tests of JSON lines, UTF-16, wide files and unsupported formats."""

import gzip
import io
import pickle
import tracemalloc
import zipfile

import pytest

from rtbcore import InputError
from rtbcore.data import Reading, read_log
from rtbcore.data.tables import sources

JSON_LINES = (
    '{"click":0,"price":32,"pctr":0.5,"time":"2024-01-31T12:00:00+01:00","device":{"os":"é"},"tags":["a","b"]}\n'
    '{"pctr":0.25,"price":7.5,"click":1,"time":"2024-01-31T12:00:01+01:00"}\n'
)
TABLE = "click\tprice\tpctr\tsite\r\n0\t32\t0.5\té\r\n1\t7\t0.25\tя\r\n"


def read_content(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return read_log(tmp_path / name, Reading(features=True))


def make_zip(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("block_bytes", [20, 2**20])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSON_LINES.encode()),
        ("a.ndjson.gz", gzip.compress(JSON_LINES.encode(), mtime=0)),
        ("a.json", JSON_LINES.encode("utf-16")),
        ("a.log", JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("mixed.jsonl", JSON_LINES.replace('"click":1', '"click":true').replace("7.5", '"7.5"').encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines_are_read_in_any_encoding_and_block_size(tmp_path, monkeypatch, name, content, block_bytes):
    monkeypatch.setattr(sources, "BLOCK_BYTES", block_bytes)
    log = read_content(tmp_path, name, content)
    assert (log.price.tolist(), log.scale, log.click.tolist()) == ([320, 75], 10, [0, 1])
    assert log.time.tolist() == [1_706_698_800_000, 1_706_698_801_000]
    assert log.features["device.os"][0] != log.features["device.os"][1] == 0
    assert log.features["tags"].offsets.tolist() == [0, 2, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"click":0,"pri', "line 3: invalid JSON"),
        ("[1]", "line 3: .*expected one JSON object"),
        ('{"click":0,"pctr":0.5}', "row 3: the price is missing"),
        ('{"click":0,"price":1,"pctr":0.5,"floor":1}', "only later lines have floor"),
    ],
)
def test_malformed_json_line_raises(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 20)
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, "a.jsonl", (JSON_LINES + line).encode())


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_file_equals_utf8_file(tmp_path, encoding):
    expected = read_content(tmp_path, "clean.txt", TABLE.encode())
    text = ("\ufeff" + TABLE).encode(encoding)
    for name, content in {"a.txt": text, "a.txt.gz": gzip.compress(text), "a.zip": make_zip("a.txt", text)}.items():
        log = read_content(tmp_path, name, content)
        assert log.price.tolist() == [32, 7]
        assert log.features["site"].tolist() == expected.features["site"].tolist()
    with pytest.raises(InputError, match="cannot be read.*truncated"):
        read_content(tmp_path, "cut.txt", text[:-1])


UNSUPPORTED_FILES = {
    "a.xlsx": (make_zip("a", ""), "a spreadsheet.*save it as CSV"),
    "renamed.csv": (make_zip("[Content_Types].xml", ""), "a spreadsheet"),
    "a.xls": (b"\xd0\xcf\x11\xe0\0", "a spreadsheet"),
    "a.pkl": (pickle.dumps([1], protocol=0), "a pickle"),
    "a.bin.gz": (gzip.compress(pickle.dumps([1])), "a pickle"),
    "a.zip": (make_zip("b.zip", make_zip("c.csv", TABLE)), "a zip inside a zip"),
    "packed.csv": (gzip.compress(TABLE.encode()), "add .gz"),
    "a.json": (b'[{"click":0,"price":1},\n{"click":0,"price":1}]', "one object on each line"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_unsupported_format_raises_with_format_name(tmp_path, name):
    content, message = UNSUPPORTED_FILES[name]
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, name, content)


def test_wide_file_allocates_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 2**14)
    header = "click,price,pctr" + "".join(f",f{index}" for index in range(200))
    content = (header + ("\n0,1,0.5" + ",7" * 200) * 100).encode()
    read_content(tmp_path, "warm.txt", TABLE.encode())
    tracemalloc.start()
    log = read_content(tmp_path, "wide.csv", content)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(log), len(log.features)) == (100, 200)
    assert peak < 100e6
