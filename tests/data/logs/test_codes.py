import re
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtbcore.data import Reading, feature_code, read_log
from rtbcore.data.logs.features import MAX_LABELS, MAX_PACKED_CODES, FeatureBuilder, FeatureChunk, TagChunk
from rtbcore.data.logs.hashing import hash_categories, hash_tags
from rtbcore.data.tables import reader, sources
from rtbcore.data.tables.schema import NULL_VALUES

FRAGMENTS = [
    "",
    " ",
    "\t",
    "0",
    "00",
    "7",
    "12",
    ".",
    ".0",
    ",",
    "|",
    "'",
    "é",
    "a",
    "null",
    "NA",
    "Mozilla/5.0",
    " " * 8,
]
CELLS = st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join), min_size=120, max_size=130)


def compute_reference_code(cell):
    cell = cell.strip()
    if whole_number := re.fullmatch(r"(\d*)(\.0*)?", cell):
        cell = re.sub(r"^0+(?=\d)", "", whole_number[1])
    if cell in NULL_VALUES:
        return 0
    state = 0xCBF29CE484222325
    for byte in cell.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return max((state ^ state >> 32) * 0x9E3779B97F4A7C15 % 2**64 >> 32, 1)


@given(CELLS)
def test_hash_categories_equals_reference(cells):
    expected = [compute_reference_code(cell) for cell in cells[3:]]
    assert hash_categories(pa.array(cells)[3:]).tolist() == expected == list(map(feature_code, cells[3:]))


@given(CELLS)
def test_hash_tags_equals_reference(cells):
    rows = np.random.default_rng(0).integers(len(cells), size=100)
    tags = TagChunk(*hash_tags(pa.array(cells))).take(rows)
    actual = [tags.codes[start:stop].tolist() for start, stop in pairwise(tags.offsets)]
    assert actual == [
        list(filter(None, map(compute_reference_code, re.split(r"[,|' \t]", cells[row])))) for row in rows
    ]


@pytest.mark.parametrize("code_count", [5, MAX_PACKED_CODES, MAX_PACKED_CODES + 1, 3 * MAX_PACKED_CODES])
@pytest.mark.parametrize("spacing", [1, 2**16])  # The second makes all codes collide in the table.
def test_feature_builder_restores_packed_codes(code_count, spacing):
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.arange(code_count + 1, dtype=np.uint32).repeat(2) * spacing)
    builder = FeatureBuilder("a")
    for chunk in np.array_split(codes, 6):
        builder.add(FeatureChunk(chunk, None, pa.array(chunk)), rng)
    order = rng.permutation(len(codes))
    assert np.array_equal(builder.build(order, is_quantity=False), codes[order])


@pytest.mark.parametrize("extension", ["csv", "parquet", "jsonl"])
def test_feature_kind_is_independent_of_format_and_blocks(extension, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(reader, "BATCH_ROWS", 50)
    rows = np.arange(300)
    features = {
        "small": rows % 7,
        "large": rows * 10**12 - 5,
        "sparse": pd.array([None if row % 3 else row for row in rows], "Int64"),
        "late_text": [str(row % 5) if row < 250 else "x" for row in rows],
        "late_fraction": [row % 5 + 0.5 * (row > 250) for row in rows],
    }
    frame = pd.DataFrame({"click": 0, "price": rows * 37 % 101, "pctr": 0.1} | features)
    path = tmp_path / f"log.{extension}"
    writers = {
        "csv": frame.to_csv,
        "parquet": frame.to_parquet,
        "jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
    }
    writers[extension](path)
    log = read_log(path, Reading(features=True))
    assert log.features["late_fraction"].tolist() == features.pop("late_fraction")
    for name, values in features.items():
        assert log.features[name].tolist() == [feature_code("" if value is pd.NA else value) for value in values]


def test_build_labels_includes_frequent_values_of_late_chunks():
    rng = np.random.default_rng(0)
    builder = FeatureBuilder("site")
    for chunk in range(20):
        cells = pa.array(
            np.where(rng.random(10_000) < 0.05, f"frequent {chunk}", rng.integers(10**6, size=10_000).astype(str))
        )
        builder.add(FeatureChunk(hash_categories(cells), None, cells), rng)
    labels = builder.build_labels().decode()
    assert len(labels) == MAX_LABELS
    assert all(labels[feature_code(f"frequent {chunk}")] == f"frequent {chunk}" for chunk in range(20))
