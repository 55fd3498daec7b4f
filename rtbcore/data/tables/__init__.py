"""Reads tables from files and DataFrames. It knows nothing of their subject, which a `Schema` supplies.

    reader.py      batches of checked columns from any format, on several threads
    text.py        delimited text; dialect.py detects its delimiter, header and decimal mark
    schema.py      columns, and matching them to a header; binding.py applies the match to a source's columns
    numbers.py, timestamps.py    cells as numbers and as times
    listing.py     the files of a directory, a zip or a glob; sources.py gives their bytes

A new file format is one function like `reader.read_parquet`, and a branch in `reader._read_source`.
Only listing.py, sources.py, schema.py and dialect.py can be imported without loading pyarrow.
"""
