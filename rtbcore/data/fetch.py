"""Download, verification and storage of the click / price / pCTR logs of the nine iPinYou campaigns."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from rtbcore.data.datasets.published import BLOB_IDS, CAMPAIGNS, COMMIT, REPOSITORY, SECOND_COMMIT, SECOND_REPOSITORY
from rtbcore.data.read import read_log
from rtbcore.data.store import campaigns as store
from rtbcore.data.store.campaigns import Counts, Listing
from rtbcore.data.store.entry import Entry
from rtbcore.data.store.home import create_workspace, store_home
from rtbcore.model.log import Log
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError

# Base URLs, in failover order.
SOURCES = (
    f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}/iPinYou_data",
    f"https://raw.githubusercontent.com/{SECOND_REPOSITORY}/{SECOND_COMMIT}/data/ipinyou-data",
)
# A file's path under a source: either repository's data directory, or a clone of either repository.
PATH_PATTERNS = (
    "{split}.theta_{id}.txt",
    "{id}/{split}.theta.txt",
    "iPinYou_data/{split}.theta_{id}.txt",
    "data/ipinyou-data/{id}/{split}.theta.txt",
    "ipinyou-data/{id}/{split}.theta.txt",
)
CREDIT = (
    "This is data of the iPinYou Global RTB Bidding Algorithm Competition (Liao, Peng, Liu and Shen, 2014), "
    f"with the pCTRs of Du et al. (2017), from the GitHub repositories {REPOSITORY} and {SECOND_REPOSITORY}. "
    "The data set states no licence."
)
DOWNLOAD_DIRECTORY = "downloads"  # in the store; caches verified files until their campaigns are stored
MEAN_ROW_BYTES = 25  # estimates the progress total when the server sends no Content-Length
MAX_ROW_BYTES = 4 * MEAN_ROW_BYTES  # bounds the memory that a faulty server can consume

Source = str | Path  # a URL, or a local directory


class PinnedFile(NamedTuple):
    """One of the eighteen files, with its expected counts and hash."""

    campaign: str
    split_name: str  # "train" or "test"
    counts: Counts
    blob_id: str

    @property
    def name(self) -> str:
        return f"{self.split_name}.theta_{self.campaign}.txt"

    @property
    def cache_path(self) -> Path:
        return store_home() / DOWNLOAD_DIRECTORY / self.name


def fetch_campaigns(
    ids: str | int | Iterable[str | int],
    *,
    mirror: str | Path | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
    note: Callable[[str], None] = lambda text: None,
) -> list[Listing]:
    """Download real iPinYou campaigns into the store, where they replace the synthetic campaigns of the same ids.

    Each file must have its pinned hash and the published counts. All the campaigns named are stored, or none.
    The files that were verified before a failure are kept, so the next call fetches only the rest.

    Args:
        ids: One id such as 3358, or several. "all" is those of the nine that are not stored yet.
        mirror: A directory or a URL to use in place of GitHub: a clone of either repository, or its directory of data.
        force: Replace campaigns that are stored already. "all" is then all nine.
        progress: Called during each download with a description, the bytes received and the total bytes.
        note: Called with the data set's credit before the first download, and with each failure of a source.

    Returns:
        A listing of each campaign that was stored.
    """
    names = _resolve_names(ids, force)
    sources: list[Source] = list(SOURCES) if mirror is None else [_parse_mirror(str(mirror).strip())]
    if not names:
        return []

    note(CREDIT)
    files = [file for name in names for file in _get_pinned_files(name)]
    logs = {}
    with create_workspace() as directory:
        for file in files:
            path = directory / file.name
            path.write_bytes(_fetch_with_failover(sources, file, progress, note))
            logs[file.campaign, file.split_name] = _read_and_verify_counts(path, file)
            file.cache_path.parent.mkdir(exist_ok=True)
            path.replace(file.cache_path)
    stored = store.save_entries([(name, Entry(logs[name, "train"], logs[name, "test"])) for name in names], force)
    for file in files:
        file.cache_path.unlink(missing_ok=True)
    return stored


def _resolve_names(ids: str | int | Iterable[str | int], force: bool) -> list[str]:
    requested_names = [str(ids)] if isinstance(ids, str | int) else [str(campaign_id) for campaign_id in ids]
    for name in requested_names:
        if name != "all" and name not in CAMPAIGNS:
            raise InputError(f"there is no campaign {name!r} to fetch; the ids are {', '.join(CAMPAIGNS)}, or all")
    if "all" in requested_names:
        return [name for name in CAMPAIGNS if force or not store.is_stored(name)]
    for name in requested_names:
        if not force and store.is_stored(name):
            raise InputError(f"the store already has {name!r}; replace it with `force=True`")
    return list(dict.fromkeys(requested_names))  # deduplicated, in the requested order


def _parse_mirror(mirror: str) -> Source:
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    if mirror.lower().startswith(("http://", "https://")):
        return mirror.rstrip("/")
    is_file_url = mirror.lower().startswith("file://")
    directory = Path(url2pathname(urlsplit(mirror).path) if is_file_url else mirror).expanduser()
    if not mirror or not directory.is_dir():
        raise InputError(f"`mirror=` is {mirror!r}, but must be a directory, or start with https:// or http://")
    return directory


def _get_pinned_files(name: str) -> list[PinnedFile]:
    return [
        PinnedFile(name, "train", CAMPAIGNS[name].train, BLOB_IDS[name].train),
        PinnedFile(name, "test", CAMPAIGNS[name].test, BLOB_IDS[name].test),
    ]


def _fetch_with_failover(
    sources: list[Source], file: PinnedFile, progress: Progress, note: Callable[[str], None]
) -> bytes:
    """Return the content of `file`. A failing source moves to the end of `sources`, so later files try it last."""
    with contextlib.suppress(OSError):  # The cached file is missing or corrupt.
        return _verify_checksum(file.cache_path.read_bytes(), file)

    failures: list[str] = []
    for source in list(sources):
        if failures:
            note(f"Cannot get {failures[-1]}. Trying {source}.")
        try:
            return _fetch_from_source(source, file, progress)
        except OSError as error:
            failures.append(str(error))
            sources.remove(source)
            sources.append(source)
    raise InputError(
        f"cannot get {'; nor '.join(failures)}. Nothing was stored, but the files verified so far are kept in "
        f"{file.cache_path.parent}. Try again, or name a clone or a mirror with `mirror=`"
    )


def _fetch_from_source(source: Source, file: PinnedFile, progress: Progress) -> bytes:
    """Try each of `PATH_PATTERNS` for `file` under `source`. An `OSError` names the location and the cause."""
    not_found_errors = []
    for pattern in PATH_PATTERNS:
        relative_path = pattern.format(split=file.split_name, id=file.campaign)
        location = source / relative_path if isinstance(source, Path) else f"{source}/{relative_path}"
        try:
            return _verify_checksum(_read_location(location, file, progress), file)
        except FileNotFoundError as error:
            not_found_errors.append(f"{location}: {error.strerror or error}")
        except OSError as error:
            raise OSError(f"{location}: {error.strerror or error}") from None
    raise OSError(not_found_errors[0])


def _read_location(location: str | Path, file: PinnedFile, progress: Progress) -> bytes:
    if isinstance(location, Path):
        return location.read_bytes()
    from rtbcore.data.datasets.download import download  # loads urllib3

    def report_progress(received_bytes: int, content_length: int) -> None:
        total_bytes = content_length or max(received_bytes, file.counts.auctions * MEAN_ROW_BYTES)
        progress(f"Downloading {file.name}", received_bytes, total_bytes)

    return download(location, file.counts.auctions * MAX_ROW_BYTES, report_progress)


def _verify_checksum(content: bytes, file: PinnedFile) -> bytes:
    """Return `content` with the LF line ends of `file`, undoing git's CRLF. Raise `OSError` on a hash mismatch."""
    actual_id = _compute_git_blob_id(content)
    if actual_id == file.blob_id:
        return content
    normalized_content = content.replace(b"\r\n", b"\n")
    if _compute_git_blob_id(normalized_content) == file.blob_id:
        return normalized_content
    raise OSError(f"the content is not the pinned file: its git blob id is {actual_id}, not {file.blob_id}")


def _read_and_verify_counts(path: Path, file: PinnedFile) -> Log:
    log = read_log(path)
    counts = Counts(log.auctions, log.clicks, log.cost)
    if counts != file.counts:
        raise InputError(
            f"{file.name} has {_format_counts(counts)}, but the published figures are {_format_counts(file.counts)}. "
            "Nothing was stored; to use it anyway, download it and run `rtb data import`"
        )
    return log


def _compute_git_blob_id(content: bytes) -> str:
    """Return the SHA-1 of a size header and `content`, as `git hash-object` does."""
    digest = hashlib.sha1(b"blob %d\0" % len(content))
    digest.update(content)
    return digest.hexdigest()


def _format_counts(counts: Counts) -> str:
    return f"{counts.auctions:,} auctions, {counts.clicks:,} clicks and a cost of {counts.cost:,}"
