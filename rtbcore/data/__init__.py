"""Data sources: files, downloads, the store, and synthetic campaigns.

Each row imports only from the rows below it, and import-linter checks that.

    load.py, imports.py, scores.py    the public API: load or list campaigns, import files, add a model's scores
    find.py, split.py, pooled.py      campaign discovery in files; train/test splitting; advertiser selection
    fetch.py                          the download of the iPinYou campaigns
    read.py                           one log, or two splits, from files or DataFrames
    datasets/                         iPinYou, AuctionNet, synthetic campaigns and ad scenarios
    store/                            imported campaigns, as memory-mapped columns on disk
    logs/                             the schema of auction logs, and its validation
    tables/                           files as batches of validated columns, for any schema

pyarrow loads only when a file is read, and filelock only when the store is changed.
"""

from rtbcore.data.datasets.market_days import read_market_days
from rtbcore.data.datasets.published import CAMPAIGNS
from rtbcore.data.datasets.synthetic import simulate
from rtbcore.data.fetch import fetch_campaigns
from rtbcore.data.imports import import_campaign, import_campaigns
from rtbcore.data.load import list_campaigns, load_campaign, load_pctr_models, load_training, remove_campaign
from rtbcore.data.logs.hashing import feature_code
from rtbcore.data.logs.options import Reading
from rtbcore.data.read import read_log, read_summary
from rtbcore.data.scores import open_campaign, store_scores
from rtbcore.data.store.campaigns import Counts, Listing, has_imported_column, save_campaign
from rtbcore.data.store.home import store_home

__all__ = [
    "CAMPAIGNS",
    "Counts",
    "Listing",
    "Reading",
    "feature_code",
    "fetch_campaigns",
    "has_imported_column",
    "import_campaign",
    "import_campaigns",
    "list_campaigns",
    "load_campaign",
    "load_pctr_models",
    "load_training",
    "open_campaign",
    "read_log",
    "read_market_days",
    "read_summary",
    "remove_campaign",
    "save_campaign",
    "simulate",
    "store_home",
    "store_scores",
]
