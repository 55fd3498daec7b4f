"""The store on a full disk, with too many open files, and with damaged files."""

import contextlib
import json
import os

import numpy as np
import pandas as pd
import pytest

from rtbcore import InputError
from rtbcore.data import import_campaign, list_campaigns, load_campaign
from rtbcore.utils.files import compute_checksum

resource = pytest.importorskip("resource")
FRAME = pd.DataFrame({"click": [0, 1] * 4, "price": 1234, "pctr": 0.5, "site": list("abcabcab"), "tags": "1,2"})


@contextlib.contextmanager
def set_resource_limit(kind, soft):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_import_on_full_disk_raises_and_keeps_stored_campaign(home):
    import_campaign(FRAME, name="a")
    large_frame = pd.concat([FRAME] * 1000).assign(price=np.arange(8000) * 37 % 8009)  # distinct rows
    with (
        pytest.raises(InputError, match="to the store .*File too large"),
        set_resource_limit(resource.RLIMIT_FSIZE, 4096),
    ):
        import_campaign(large_frame, name="a", force=True)
    assert len(load_campaign("a").test) == 4
    assert [path.name for path in (home / "campaigns").iterdir()] == ["a"]


def test_load_detects_each_corrupt_column_and_accepts_restored_one(home):
    import_campaign(FRAME, name="a")
    assert len(files := list(home.rglob("*.npy"))) == 7
    for file in files:
        original = file.read_bytes()
        for corrupt in (
            original[:129] + bytes([original[129] ^ 1]) + original[130:],
            original.replace(b"}", b"(", 1),
            original[:-1],
        ):
            file.write_bytes(corrupt)
            os.utime(file, (1, 1))
            with pytest.raises(InputError, match=f"damaged .{file.name}"):
                load_campaign("a")
        file.write_bytes(original)
    assert list_campaigns()[0].problem is None


@pytest.mark.parametrize("change", [{"split": "1/0"}, {"made": []}, {"made": {"pctr": "x"}}, {"scale": 10**400}])
def test_load_with_invalid_manifest_reports_damage(home, change):
    import_campaign(FRAME, name="a")
    path = home / "campaigns" / "a" / "entry.json"
    manifest = json.loads(path.read_text()) | change
    path.write_text(json.dumps(manifest | {"sha256": compute_checksum(manifest)}))
    with pytest.raises(InputError, match="damaged"):
        load_campaign("a")


def test_listing_at_open_file_limit_does_not_report_damage(rtb):
    import_campaign(pd.concat([FRAME, pd.DataFrame({f"f{n}": range(8) for n in range(300)})], axis=1), name="a")
    with set_resource_limit(resource.RLIMIT_NOFILE, 256):
        problem = list_campaigns()[0].problem
        assert "problem" not in rtb("data", "list", "--json").json[0]
    assert "Too many open files" in problem and "damaged" not in problem
