"""Every download here is from a loopback server, with synthetic files and hashes."""

import hashlib
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rtbcore import InputError
from rtbcore.data import CAMPAIGNS, Counts, fetch, fetch_campaigns, load_campaign
from rtbcore.data.datasets import download
from rtbcore.data.datasets.published import BLOB_IDS, BlobIds
from rtbcore.data.store import campaigns as store

TRAIN, TEST = b"0 70 0.002\n1 6 0.25\n", b"1 9 0.5\n"


def compute_blob_id(content):
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests[self.path] += 1
        if self.server.throttle_counts[self.path]:
            self.server.throttle_counts[self.path] -= 1
            self.send_response(429)
            self.send_header("Retry-After", "7")
            return self.end_headers()
        if (content := self.server.files.get(self.path)) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        is_truncated = self.server.requests[self.path] <= self.server.truncation_counts[self.path]
        return self.wfile.write(content[:3] if is_truncated else content)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {}
        # By path: the requests received, and how many to truncate or to answer with status 429.
        server.requests = Counter()
        server.truncation_counts = Counter()
        server.throttle_counts = Counter()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(fetch, "SOURCES", (server.url, f"{server.url}/second"))
        monkeypatch.setattr(download, "RETRIES", download.RETRIES.new(backoff_factor=0))
        for name, published in CAMPAIGNS.items():
            monkeypatch.setitem(CAMPAIGNS, name, published._replace(train=Counts(2, 1, 76), test=Counts(1, 1, 9)))
            monkeypatch.setitem(BLOB_IDS, name, BlobIds(compute_blob_id(TRAIN), compute_blob_id(TEST)))
            server.files |= {f"/train.theta_{name}.txt": TRAIN, f"/test.theta_{name}.txt": TEST}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_fetched_campaign_replaces_synthetic_campaign(rtb, server):
    assert (
        "Liu and Shen, 2014), with the pCTRs of Du et al."
        in rtb("data", "fetch", "3358", "--from", server.url + "/").err
    )
    campaign = load_campaign("3358")
    assert (campaign.source, campaign.train.price.tolist(), campaign.test.pctr.tolist()) == ("real", [70, 6], [0.5])
    assert "--force" in rtb("data", "fetch", "3358", "--from", server.url, fails=True).err
    assert len(fetch_campaigns("all", mirror=server.url)) == 8
    assert len(fetch_campaigns("all", mirror=server.url, force=True)) == 9


def test_fetch_from_repository_root_mirror_finds_files(server):
    server.files = {f"/iPinYou_data{path}": content for path, content in server.files.items()}
    assert fetch_campaigns(2997, mirror=server.url)[0].test == (1, 1, 9)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "the connection was interrupted"),
        ("absent", "404"),
        ("changed", "git blob id"),
        ("counts", "a cost of 8, but the published figures"),
        ("huge", "exceeds 100 bytes"),
    ],
)
def test_fetch_failure_stores_nothing(rtb, server, monkeypatch, fault, message):
    path, other = "/test.theta_3358.txt", b"1 8 0.5\n"
    server.truncation_counts[path] = 99 if fault == "cut" else 0
    server.files[path] = {"cut": TEST, "absent": None, "huge": TEST * 100}.get(fault, other)
    if fault == "counts":
        monkeypatch.setitem(BLOB_IDS, "3358", BlobIds(compute_blob_id(TRAIN), compute_blob_id(other)))
    error = rtb("data", "fetch", "2997", "3358", "--from", server.url, fails=True).err
    assert message in error and path.lstrip("/") in error
    assert store.list_stored_names() == []


def test_fetch_with_invalid_id_or_mirror_fails(rtb, server):
    assert "the ids are 1458" in rtb("data", "fetch", "1", "--from", server.url, fails=True).err
    assert "must be a directory, or start with" in rtb("data", "fetch", "3358", "--from", "mirror", fails=True).err


def test_fetch_from_throttling_server_honors_retry_after(server, monkeypatch):
    sleep_seconds = []
    monkeypatch.setattr("urllib3.util.retry.time.sleep", sleep_seconds.append)
    server.throttle_counts["/train.theta_2997.txt"] = 2
    server.truncation_counts["/test.theta_2997.txt"] = 2
    assert fetch_campaigns(2997)[0].test == (1, 1, 9)
    assert sleep_seconds == [7, 7]


def test_fetch_after_failure_reuses_verified_files(server, home):
    server.truncation_counts["/test.theta_3358.txt"] = 99
    with pytest.raises(InputError, match="verified so far are kept"):
        fetch_campaigns([2997, 3358])
    (home / "downloads/test.theta_2997.txt").write_bytes(b"damaged")
    server.truncation_counts.clear()
    server.requests.clear()
    assert len(fetch_campaigns([2997, 3358])) == 2
    assert set(server.requests) == {"/test.theta_2997.txt", "/test.theta_3358.txt"}
    assert not list((home / "downloads").iterdir())


@pytest.mark.parametrize("first_source_content", [None, b"another file"])
def test_fetch_fails_over_to_second_source_unless_mirror_is_set(server, first_source_content):
    server.files = {
        "/train.theta_2997.txt": first_source_content,
        "/second/2997/train.theta.txt": TRAIN,
        "/second/2997/test.theta.txt": TEST,
    }
    with pytest.raises(InputError, match="cannot get"):
        fetch_campaigns(2997, mirror=server.url)
    assert fetch_campaigns(2997)[0].train == (2, 1, 76)
    assert "/test.theta_2997.txt" not in server.requests


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("path_pattern", ["iPinYou_data/{}.theta_2997.txt", "data/ipinyou-data/2997/{}.theta.txt"])
def test_fetch_from_local_clone_makes_no_request(server, tmp_path, path_pattern, line_end):
    clone = tmp_path / "my clone"
    for split_name, content in {"train": TRAIN, "test": TEST}.items():
        path = clone / path_pattern.format(split_name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.replace(b"\n", line_end))
    for mirror in (clone, clone.as_uri()):
        assert fetch_campaigns(2997, mirror=mirror, force=True)[0].train == (2, 1, 76)
    assert not server.requests
