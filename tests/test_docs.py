"""Runs the code blocks of the README and the docs, page by page, in a directory with the files that they name.

It also checks the output that they show, their links, and the names that the reference lists.
"""

import importlib
import pkgutil
import re
import shlex
import shutil
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest

from cli.main import rtb as group
from learners import Learner

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = ROOT / "docs" / "reference"
WRITTEN_PAGES = [page for page in PAGES if page.parent != REFERENCE]
TUTORIAL = ROOT / "docs" / "tutorial.md"
NUMBER = re.compile(r"\d[\d,]*\.?\d*(?:e-\d+)?")
WORKLOAD_REDUCTIONS = {
    r"--seeds \d+": "--seeds 1",
    r"--auctions \d+": "--auctions 480",
    r"days=\d+, auctions=50_000": "days=1, auctions=480",
    r"(rtb compete .*)": r"\1 --days 1 --seeds 1",
    r"--runs \d+": "--runs 4",
    r"--impressions \d+": "--impressions 2000",
    r"(my_learner.py:Ppo\S*)": r"\1 --set rollouts=1",
    r"(rtb compare|rtb reproduce \S+)": r"\1 --jobs 1",
    r"--campaign all --agent lin,pid": "--campaign 2997 --agent lin,pid",
}
# Exported for other packages of the project, but not public API.
INTERNAL_NAMES = {"Learner", "has_imported_column", "import_campaign", "load_training"}


@pytest.fixture
def working_directory(tmp_path, log_file, monkeypatch):
    rng, row_count = np.random.default_rng(0), 3000
    site, region = rng.integers(9, size=(2, row_count))
    click_, price = (rng.random(row_count) < 0.02 * (1 + site + region)).astype(int), rng.integers(1, 99, row_count)
    featured = pd.DataFrame({"click": click_, "price": price, "site": site, "region": region})
    featured.to_csv(tmp_path / "featured.csv", index=False)
    wins = pd.DataFrame({"click": click_, "paid": price / 1000, "pctr": 0.02 * (1 + site)})
    bid = rng.integers(20, 80, row_count)
    won = bid >= price
    bids = {"bid": bid, "won": won, "win_price": price * won, "click": click_ * won, "pctr": wins.pctr}
    pd.DataFrame(bids).to_csv(tmp_path / "bids.csv", index=False)
    wins.to_parquet(tmp_path / "wins.parquet")
    wins.to_csv(tmp_path / "wins.csv.gz", index=False)
    pd.DataFrame((rng.random((row_count, 3)) < [0.1, 0.2, 0.3]).astype(int), columns=list("abc")).to_csv(
        tmp_path / "clicks.csv", index=False
    )
    for name in ("train", "test", "1458", "2259", "2997", "3358", "3427"):
        shutil.copy(log_file, tmp_path / f"{name}.theta.txt")
    (tmp_path / "exports").mkdir()
    for index, date in enumerate(("2024-01-30", "2024-01-31", "2024-02-01")):
        day = featured[index::3].assign(pctr=wins["pctr"])
        day.to_csv(tmp_path / "exports" / f"{date}.csv.gz", index=False)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    original_post_init = Learner.__post_init__

    def limit_updates(self):
        original_post_init(self)
        self.updates = min(self.updates, 3)

    monkeypatch.setattr(Learner, "__post_init__", limit_updates)


def reduce_workload(code):
    for pattern, replacement in WORKLOAD_REDUCTIONS.items():
        code = re.sub(pattern, replacement, code)
    return code


def split_commands(block):
    for line in reduce_workload(block.replace("\\\n", " ")).splitlines():
        yield shlex.split(line.removeprefix("./run "), comments=True)


def find_code_blocks(page):
    """Return the language and the text of each code block in `page`."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def split_words_and_numbers(line):
    numbers = [float(number.replace(",", "")) for number in NUMBER.findall(line)]
    return NUMBER.sub("#", line).replace("─", "").split(), numbers


def assert_output_contains(expected, printed, *, tolerance):
    """Assert that each line of `expected` is in `printed`, with numbers within the relative `tolerance`."""
    printed_lines = [split_words_and_numbers(line) for line in printed.splitlines()]
    for line in expected.splitlines():
        words, numbers = split_words_and_numbers(line)
        assert (words, pytest.approx(numbers, rel=tolerance)) in printed_lines, f"{line}\nis not in:\n{printed}"


def drop_first_agent_column(table):
    """Remove from `table` the first cell after each row's label, and the first name of the header."""
    return re.sub(r"(?m)^(.*?) {2,}(?:\S+ ± )?\S+", r"\1", table)


def parse_command(command, args):
    if isinstance(command, click.Group):
        return parse_command(command.commands[args[0]], args[1:])
    return command.make_context(command.name, args)


@pytest.mark.slow
@pytest.mark.parametrize("page", WRITTEN_PAGES, ids=lambda page: page.name)
def test_code_blocks_run_and_print_documented_output(page, working_directory, rtb):
    """A `console` block needs a network, a cluster or an installer, so its `rtb` commands are only parsed.

    A `python` block that starts with a file's name is saved as that file. In the tutorial, a `text` block shows what
    the command before it printed.
    """
    printed = ""
    for language, block in find_code_blocks(page):
        assert language in ("python", "sh", "console", "text")
        if language == "text" and page == TUTORIAL:
            assert_output_contains(block, printed, tolerance=0.005)
        elif file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block, encoding="utf-8")
        elif language == "python":
            exec(compile(reduce_workload(block), page.name, "exec"), {"__name__": "docs"})
        for program, *args in split_commands(block) if language in ("sh", "console") else ():
            assert program == "rtb" or language == "console"
            if language == "sh":
                printed = rtb(*args).out
            elif program == "rtb":
                parse_command(group, args)


@pytest.mark.slow
def test_readme_output_matches_first_command(rtb):
    """Training differs a little between processors, so of the learner's own column only the score is compared."""
    (_, command_block), (_, expected), *_ = find_code_blocks(ROOT / "README.md")
    _, *args = next(split_commands(command_block))
    printed = rtb(*args).out
    assert_output_contains(drop_first_agent_column(expected), drop_first_agent_column(printed), tolerance=0.001)
    assert_output_contains(re.search("share of the optimum.*", expected)[0], printed, tolerance=0.005)


def read_reference():
    return "".join(page.read_text(encoding="utf-8") for page in REFERENCE.glob("*.md"))


def read_reference_members():
    """Return the names in `members` for each mkdocstrings directive of the reference, by the directive's path."""
    directives = re.findall(r"^::: ([\w.]+)\n(?: .*\n)*?(?: +members: \[([^]]*)\]|(?! ))", read_reference(), re.M)
    return {path: re.findall(r"\w+", members) for path, members in directives}


def find_reference_paths():
    members = read_reference_members()
    return {*members, *(f"{path}.{name}" for path, names in members.items() for name in names)}


def test_reference_members_exist():
    """mkdocstrings silently omits an unknown member."""
    for path, names in read_reference_members().items():
        owner = pkgutil.resolve_name(path)
        assert set(names) <= {*dir(owner), *getattr(owner, "__annotations__", ())}, path


def test_reference_lists_every_exported_name():
    modules = [importlib.import_module(path) for path in read_reference_members() if path.islower()]
    exported = {name for module in modules for name in getattr(module, "__all__", ())}
    assert exported - set(re.findall(r"\w+", read_reference())) == INTERNAL_NAMES


def test_reference_lists_every_name_imported_in_manual():
    code = "".join(
        block for page in WRITTEN_PAGES for language, block in find_code_blocks(page) if language == "python"
    )
    imports = re.findall(r"^from ((?:rtbcore|bidders|learners)\S*) import ([\w, ]+)", code, re.M)
    paths = {f"{module}.{name.strip()}" for module, names in imports for name in names.split(",")}
    assert paths
    assert paths <= {*find_reference_paths(), *re.findall(r"`([\w.]+)`", read_reference())}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor and target.resolve().parent == REFERENCE:
            assert anchor in find_reference_paths()
        elif anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
