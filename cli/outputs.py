"""Validation of output paths, so that none overwrites an input, a store file or another output; a study's outputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cli.views import export
from cli.views.text import print_note
from rtbcore import InputError
from rtbcore.data.store.home import get_campaigns_directory
from rtbcore.data.tables.listing import list_files
from rtbcore.utils.files import File, expand_home, resolve_path, validate_writable

if TYPE_CHECKING:
    import pandas as pd

# In a log directory, a file with such a suffix is the output of an earlier command and not part of the log.
NON_LOG_SUFFIXES = (*export.HTML_SUFFIXES, *export.IMAGE_SUFFIXES, ".policy", ".safetensors")


class Output(NamedTuple):
    """An output path given by an option."""

    path: File | None  # None if the option was not given
    suffixes: Sequence[str] = ()  # the allowed suffixes; empty allows any


def validate_outputs(*outputs: Output, inputs: Iterable[File | None] = (), generated: Iterable[File] = ()) -> None:
    """Raise InputError if an output is not writable or would overwrite data. Call this before any slow work.

    Args:
        outputs: All outputs of the command, so that collisions between them are detected.
        inputs: The files, directories and globs that the command reads.
        generated: Further output paths, whose directory may not exist yet.
    """
    paths = list(generated)
    for path, suffixes in outputs:
        if path is None:
            continue
        if suffixes and not export.has_suffix(path, suffixes):
            raise InputError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
        validate_writable(path)
        paths.append(path)

    for first, second in itertools.combinations(paths, 2):
        # Most file systems of macOS and Windows are case-insensitive.
        if str(resolve_path(first)).casefold() == str(resolve_path(second)).casefold():
            raise InputError(f"cannot write {second}: another output of this command has that path; name another file")

    sources = [source for source in inputs if source]
    for path in paths:
        if resolve_path(path).is_relative_to(resolve_path(get_campaigns_directory())) or _contains_file(
            get_campaigns_directory(), path
        ):
            raise InputError(f"cannot write {path}: it is in the data store; name a path outside it")
        for source in sources:
            if _contains_file(source, path):
                raise InputError(f"cannot write {path}: it is an input of this command ({source}); name another file")


def _contains_file(source: File, path: File) -> bool:
    """Return whether `path` is one of the files of `source`, following symbolic and hard links."""
    target = resolve_path(path)
    return target.is_file() and any(target.samefile(file) for file in _list_source_files(source))


def _list_source_files(source: File) -> list[Path]:
    """List the files that a reader would open for `source`, which is a file, a directory or a glob."""
    path = expand_home(source)
    if path.is_file():
        return [path]
    try:
        files = [file for file in list_files(path) if isinstance(file, Path)]
    except InputError:  # the reader reports this before anything is written
        return []
    return [file for file in files if file.is_file() and not export.has_suffix(file, NON_LOG_SUFFIXES)]


@dataclass(frozen=True)
class StudyOutputs:
    """The output paths of a study. Its `output_directory` receives a report and a table of runs too."""

    report: str | None
    csv: str | None
    plot: str | None
    output_directory: str | None

    def validate(self, inputs: Iterable[File]) -> None:
        """Raise InputError if an output is not writable or would overwrite one of `inputs`."""
        validate_outputs(
            Output(self.report, export.HTML_SUFFIXES),
            Output(self.csv, export.TABLE_SUFFIXES),
            Output(self.plot, export.IMAGE_SUFFIXES),
            inputs=inputs,
            generated=filter(None, [self.output_directory, self._default_report, self._default_table]),
        )

    def write_report(self, render_page: Callable[[], str]) -> None:
        """Write the HTML that `render_page` returns. Rendering is slow, so it is skipped if no report is requested."""
        if files := list(filter(None, [self.report, self._default_report])):
            html = render_page()
            for file in files:
                export.write_text(html, file)
                print_note(f"Wrote the report to {file}.")

    def write_tables(self, build_frame: Callable[[], pd.DataFrame]) -> None:
        """Write the result of `build_frame`. Importing pandas is slow, so it is skipped if no table is requested."""
        for file in filter(None, [self.csv, self._default_table]):
            export.write_table(build_frame(), file)

    @property
    def _default_report(self) -> str | None:
        return self._get_default_path("report.html", explicit_path=self.report)

    @property
    def _default_table(self) -> str | None:
        return self._get_default_path("runs.csv", explicit_path=self.csv)

    def _get_default_path(self, name: str, explicit_path: str | None) -> str | None:
        """Return the path of `name` in the output directory; None if there is none, or if it equals `explicit_path`."""
        if not self.output_directory:
            return None
        file = str(Path(self.output_directory, name))
        return None if explicit_path and resolve_path(explicit_path) == resolve_path(file) else file
