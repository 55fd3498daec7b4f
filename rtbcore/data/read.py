"""Reads one auction log, or a training and a test part, from files or a DataFrame."""

from __future__ import annotations

from dataclasses import replace
from os import PathLike
from os.path import realpath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rtbcore.data.logs.campaigns import find_campaign_files
from rtbcore.data.logs.options import ADVERTISER, Reading
from rtbcore.data.logs.outcomes import find_common_auction
from rtbcore.data.logs.summary import parse_summary
from rtbcore.data.logs.units import match_pctr_unit
from rtbcore.data.logs.validation import validate_one_currency
from rtbcore.data.tables.listing import TableFiles, get_root, is_glob, is_json_document, list_files, select_table_files
from rtbcore.data.tables.schema import format_names
from rtbcore.data.tables.sources import prefix_errors
from rtbcore.model.log import Log, Summary, find_common_scale, rescale_ticks
from rtbcore.utils.errors import InputError

if TYPE_CHECKING:
    from rtbcore.data.logs.builder import LogBuilder

Data = Any  # a path, a pandas DataFrame, or the TableFiles that were found in a path


def read_log(data: Data, reading: Reading | None = None) -> Log:
    """Read and check files or a DataFrame with a row for each auction.

    Args:
        data: A DataFrame, or a file of text, Parquet or JSON lines, which may be compressed. Or a directory, a zip or
            a glob of such files, which are read as one log.
        reading: Which columns to read, and what they mean. By default they are known by their usual names, a pCTR
            is required, and features are not read.

    Returns:
        The auctions in time order, with prices in integer ticks.

    Raises:
        InputError: At the first malformed row beyond `reading.max_bad_rows`, with the file, the line and the cause.

    Example:
        log = read_log("wins.csv.gz", Reading(columns={"price": "paid"}, per_impression=True))
    """
    reading = reading or Reading()
    builder = _gather_rows(_find_files(data, reading), reading)
    with prefix_errors(builder.name):
        return builder.build()


def read_summary(data: Data, per_impression: bool = False) -> Summary:
    """Read an info.json, which replaces a training log.

    Args:
        data: The path of a JSON object with `imp_train`, `clk_train`, `cost_train` and optionally
            `price_counter_train`, the number of auctions at each whole price from 0.
        per_impression: The cost sums prices for one impression, and not for a thousand.
    """
    files = _find_files(data, Reading())
    if not isinstance(files, TableFiles) or len(files.files) > 1:
        raise InputError("a summary is a single JSON file")
    with prefix_errors(files):
        return parse_summary(files.files[0], per_impression)


def read_splits(train: Data | None, test: Data | None, reading: Reading) -> tuple[Log | Summary | None, Log | None]:
    """Read `train` and `test` with one scale, currency, auction type and kind of each feature. Either may be None."""
    train, test = (None if data is None else _find_files(data, reading) for data in (train, test))
    if train is None or test is None:
        log = read_log(test if train is None else train, reading)
        return (None, log) if train is None else (log, None)
    _validate_disjoint(train, test)
    if isinstance(train, TableFiles) and is_json_document(train.files[0]):
        if reading.micros:
            raise InputError("`micros=True` does not apply to a summary; give training rows")
        train_part: Log | Summary = read_summary(train, reading.per_impression)
        test_part = read_log(test, reading)
    else:
        train_part, test_part = _read_two_logs(train, test, reading)
    scale = find_common_scale(train_part, test_part)
    return rescale_ticks(train_part, scale, get_label(train)), rescale_ticks(test_part, scale, get_label(test))


def get_label(data: Data | None) -> str:
    """Return the name of `data` for messages and titles."""
    if not isinstance(data, str | PathLike | TableFiles):
        return "DataFrame"
    path = Path(str(data) if isinstance(data, TableFiles) else data).expanduser()
    name = get_root(path).absolute().name
    return f"{name}/{path.name}" if is_glob(path) else name


def _find_files(data: Data, reading: Reading) -> TableFiles | Any:
    """Return the files of the one log that the path `data` names. Files and DataFrames are returned unchanged."""
    if isinstance(data, TableFiles) or (hasattr(data, "iloc") and hasattr(data, "columns")):
        return data
    if not isinstance(data, str | PathLike):
        raise InputError(f"a log must be a path or a pandas DataFrame, not {type(data).__name__}")
    path = Path(data).expanduser()
    found = list_files(path)
    if len(found) > 1 and not is_glob(path) and any(map(all, find_campaign_files(found, path).values())):
        raise InputError(f"{path} holds a training and a test part; name one, or give it as `log=`")
    return select_table_files(path, found, reading)


def _gather_rows(data: TableFiles | Any, reading: Reading) -> LogBuilder:
    """Return a builder with the rows of `reading.advertiser` in `data`, or with all rows if it names none."""
    from rtbcore.data.datasets.auctionnet import AuctionNetAdapter  # These load pyarrow.
    from rtbcore.data.logs.builder import LogBuilder
    from rtbcore.data.logs.schema import STEP, TIME, LogSchema
    from rtbcore.data.tables.reader import read_table

    schema = LogSchema(reading)
    builder = LogBuilder(schema, data if isinstance(data, TableFiles) else "the DataFrame")
    auctionnet = AuctionNetAdapter()
    advertisers: set[str] = set()
    with prefix_errors(builder.name):
        if not isinstance(data, TableFiles):
            if getattr(data.index.dtype, "kind", "") == "M" and not schema.find_candidates(
                list(map(str, data.columns)), TIME
            ):
                data = data.assign(time=data.index)
        elif is_json_document(data.files[0]):
            raise InputError(
                "a single JSON document is read as a summary, which has no auctions to replay and can only be the "
                "training part (`train=`); a log in JSON needs one object on each line"
            )
        for batch in read_table(data, schema):
            is_auctionnet = STEP.key in batch.columns
            if column := batch.columns.get(ADVERTISER.key):
                advertisers.update(column.names)
                if reading.advertiser is not None:
                    batch = batch.take(column.find_rows(str(reading.advertiser)))
                elif is_auctionnet and len(advertisers) > 1 and not reading.pools_advertisers:
                    raise InputError(
                        f"the log holds several advertisers ({format_names(advertisers)}); choose "
                        "one with `advertiser=`"
                    )
            builder.add(auctionnet.adapt(batch) if is_auctionnet else batch)
        if advertisers and reading.advertiser is not None and str(reading.advertiser) not in advertisers:
            raise InputError(f"the log has no advertiser {reading.advertiser}, but {format_names(advertisers)}")
    if periods := auctionnet.get_periods():
        builder.facts = replace(builder.facts, auctionnet=periods)
        builder.reading = replace(reading, per_impression=True)
    return builder


def _read_two_logs(train: Data, test: Data, reading: Reading) -> tuple[Log, Log]:
    train_builder = _gather_rows(train, reading)
    if features := train_builder.features:  # A quantity stays one in the test log, even if it has only integers there.
        reading = replace(reading, quantities=frozenset(name for name in features if features[name].is_quantity))
    builders = (train_builder, _gather_rows(test, reading))
    validate_one_currency(
        {f"{name} of {get_label(one.name)}": values for one in builders for name, values in one.currencies.items()}
    )

    def build_train_and_test_logs(**options: Any) -> list[Log]:
        logs = []
        for builder in builders:
            with prefix_errors(builder.name):
                logs.append(builder.build(**options))
        return logs

    may_differ = all(builder.has_bids and builder.schema.may_have_losses for builder in builders)
    train_log, test_log = build_train_and_test_logs(
        auction=find_common_auction(*build_train_and_test_logs(is_preview=True)) if may_differ else None
    )
    if train_log.features and test_log.features:  # A feature that reveals one part's outcomes leaves both.
        withheld = (
            builders[1].features.keys() - test_log.features.keys()
            | builders[0].features.keys() - train_log.features.keys()
        )
        train_log, test_log = (
            replace(log, features={name: log.features[name] for name in log.features if name not in withheld})
            for log in (train_log, test_log)
        )
    test_log = match_pctr_unit(test_log, train_log, reading, get_label(test))
    return match_pctr_unit(train_log, test_log, reading, get_label(train)), test_log


def _validate_disjoint(train: Data, test: Data) -> None:
    """Raise `InputError` if a directory or a glob puts a test file into `train`. One file named twice is intended."""
    if isinstance(train, TableFiles) and isinstance(test, TableFiles) and len(train.files) + len(test.files) > 2:
        train_paths = {realpath(str(file)) for file in train.files}
        for file in (file for file in test.files if realpath(str(file)) in train_paths):
            raise InputError(f"{file} is in both the training and the test part; to split one log, give it as `log=`")
