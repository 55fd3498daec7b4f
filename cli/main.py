"""The `rtb` command. Subcommands import their dependencies lazily, so that `--help` is fast."""

import os
import re
import sys
from typing import Any, NoReturn

import click

from cli.commands.ads import ads
from cli.commands.agents import agents
from cli.commands.compare import compare
from cli.commands.compete import compete
from cli.commands.ctr import ctr
from cli.commands.data import data
from cli.commands.price import price
from cli.commands.replay import replay
from cli.commands.reproduce import reproduce
from cli.commands.sweep import sweep
from cli.commands.train import train
from cli.process import configure_stream_encoding, raise_open_file_limit, reduce_gc_frequency
from cli.views.flags import rewrite_as_flags
from cli.views.text import escape_control_characters

EXTRA_ARGUMENTS = re.compile(r"Got unexpected extra arguments? \((?P<first>[^ )]+)")  # click's error message


class _CommandGroup(click.Group):
    """A command group that explains the extra arguments which a shell expands from an unquoted glob."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            extra = EXTRA_ARGUMENTS.match(error.message)
            if extra and os.path.exists(extra["first"]):  # noqa: PTH110, since `Path` raises for a name too long
                raise click.UsageError(
                    f"unexpected extra file {extra['first']}. To read several files as one log, give their directory, "
                    "or quote the glob so that the shell does not expand it: 'logs/*.csv'",
                    error.ctx,
                ) from None
            raise


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="rtb")
def rtb() -> None:
    """Replay real-time-bidding logs, train bidders, score them against the hindsight optimum, and select ads.

    Start with: rtb replay --campaign 3358 --agent sac
    """


for command in (replay, train, sweep, compare, compete, reproduce, agents, data, ctr, price, ads):
    rtb.add_command(command)


def main(args: list[str] | None = None) -> None:
    """Run `rtb` on `args` (default: `sys.argv`). Print a message for an input error, and a traceback for a bug."""
    # The matrices are small, and starting one BLAS thread per core slows every command.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    reduce_gc_frequency()
    raise_open_file_limit()
    configure_stream_encoding()
    try:
        rtb(args, prog_name="rtb", windows_expand_args=False)  # click would expand even a quoted glob
    except MemoryError:
        _exit_with_error("out of memory")
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else rewrite_as_flags(str(error)))
    except ValueError as error:
        from rtbcore.utils.errors import InputError  # lazy: loads all of rtbcore

        if not isinstance(error, InputError):
            raise
        _exit_with_error(rewrite_as_flags(str(error)))


def _exit_with_error(message: str) -> NoReturn:
    lines = [escape_control_characters(line) for line in message.split("\n")]
    click.echo("Error: " + "\n".join(lines), err=True)
    sys.exit(1)
