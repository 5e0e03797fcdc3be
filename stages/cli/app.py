"""Runs one command, and turns whatever goes wrong into one line and an exit status."""

import errno
import logging
import os
import signal
import sys
import traceback
import warnings
from contextlib import redirect_stdout, suppress
from typing import Annotated, Any

import typer

import pipeline
from pipeline import events, files
from pipeline.errors import BadInput, DiskFull, OutOfMemory, PipeError, Stopped, is_out_of_memory, summarise
from stages.cli import commands, config
from stages.cli.groups import expand_groups
from stages.cli.terminal import Terminal

INTERRUPTED = Stopped.exit_status
_PATH_FAULTS = (
    errno.ENOENT,
    errno.EACCES,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)


def app_for(command: str) -> typer.Typer:
    """With just that command, if it is one: typer spends time on each flag of each that it has."""
    app = typer.Typer(
        help="Take an image classifier to the fastest engine that kept its accuracy. Start with `pipe run`.",
        context_settings={"help_option_names": ["-h", "--help"]},
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(invoke_without_command=True)(_before_any_command)
    for name in [command] if command in commands.BY_NAME else commands.BY_NAME:
        app.command(name)(expand_groups(commands.named(name)))
    return app


def _before_any_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version or context.invoked_subcommand is None:
        typer.echo(f"pipe {pipeline.__version__}" if version else context.get_help())
        raise typer.Exit


def invoke(arguments: list[str]) -> int:
    command = next((word for word in arguments if not word.startswith("-")), "")
    wants_help = bool({"-h", "--help"} & {*arguments})
    fault = None
    try:
        arguments = arguments if wants_help else _with_config(command, arguments)
    except (BadInput, OSError) as error:
        fault = error
    # Read here as well, since they also govern how a fault in the other arguments is reported.
    as_json, debug = "--json" in arguments, "--debug" in arguments
    _prepare_process(debug=debug)
    follows = (
        command in ("train", "pretrain", "bench-train", "run", "eval")
        and os.environ.get("RANK", "0") != "0"
        and "MASTER_ADDR" in os.environ
    )
    terminal = Terminal(command, as_json=as_json and not wants_help and not follows)
    message, status = None, 0
    try:
        if fault:
            raise fault
        with events.listening(terminal), redirect_stdout(sys.stderr if terminal.as_json else sys.stdout):
            app = app_for(command if arguments[:1] == [command] else "")
            status = app(arguments, prog_name="pipe", standalone_mode=False, obj=terminal) or 0
    except (KeyboardInterrupt, typer.Abort):
        status = INTERRUPTED
    except Exception as error:
        if debug:
            traceback.print_exc()
        failure = _as_pipe_error(error, command if command in commands.BY_NAME else None)
        message, status = str(failure), failure.exit_status
    if status == INTERRUPTED:
        message = None if follows else message or "Interrupted. The files that were finished are kept."
    with suppress(BrokenPipeError):
        terminal.finish(message, is_fault=status != INTERRUPTED)
    return status


def _with_config(command: str, arguments: list[str]) -> list[str]:
    if command not in commands.BY_NAME or not any(word.startswith("--config") for word in arguments):
        return arguments
    after = arguments.index(command) + 1
    group: Any = typer.main.get_command(app_for(command))
    return [*arguments[:after], *config.expand(arguments[after:], group.commands[command].params)]


def _prepare_process(*, debug: bool) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that drafts and children are cleaned up
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    if not debug:
        logging.disable(logging.CRITICAL)
        warnings.simplefilter("ignore")
        warnings.showwarning = lambda *_, **__: None  # some libraries put their own filters in front
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _as_pipe_error(error: Exception, command: str | None) -> PipeError:
    if isinstance(error, PipeError):
        return error
    if hasattr(error, "format_message"):  # a usage error, whose class differs between versions of typer
        cause = " ".join(error.format_message().split())
        usage = f"pipe {command} --help" if command else "pipe --help"
        return BadInput(f"{cause}{'' if cause.endswith(('.', '?')) else '.'} See `{usage}`.")
    if files.is_disk_full(error):
        return DiskFull()
    if isinstance(error, OSError) and error.errno in _PATH_FAULTS and error.filename:
        return BadInput(f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions.")
    if is_out_of_memory(error):
        return OutOfMemory("Out of memory. Try a smaller --batch-size or --size.")
    return PipeError(
        f"Internal error ({summarise(error)}). Run again with --debug, and report the traceback."
    )
