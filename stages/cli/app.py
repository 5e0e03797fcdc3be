"""Runs one command, and turns whatever goes wrong into one line and an exit status."""

import os
import signal
import sys
import traceback
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import pipeline
from pipeline import events, formatting
from pipeline.errors import BadInput, PipeError, Stopped, summarize, to_pipe_error
from pipeline.images import reading
from pipeline.system import plugins
from pipeline.system.distributed import dist_info
from stages.cli import commands, config, log
from stages.cli.groups import expand_groups
from stages.cli.terminal import Terminal

INTERRUPTED = Stopped.exit_status
_LED = ("train", "pretrain", "bench-train", "profile", "run", "eval")
"""Under torchrun, only rank 0 speaks for these."""


def app_for(command: str) -> typer.Typer:
    """With just that command, if it is one: typer spends time on each flag of each that it has."""
    app = typer.Typer(
        help="Take an image classifier to the fastest engine that kept its accuracy. Start with `pipe run`.",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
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
    except (BadInput, OSError) as in_config:
        fault = in_config
    # Read here as well, since they also govern how a fault in the other arguments is reported.
    as_json, debug = "--json" in arguments, "--debug" in arguments
    _prepare_process()
    with nullcontext() if debug else log.diverted() as said:
        follows = command in _LED and not dist_info.is_rank_0()
        terminal = Terminal(command, as_json=as_json and not wants_help and not follows)
        error = fault or _attempt(terminal, arguments)
        failure = _as_pipe_error(error, command) if error else None
        status, message = (failure.exit_status, str(failure)) if failure else (0, None)
        if error and not said:
            traceback.print_exception(error)
        elif error and said and status == PipeError.exit_status:
            said.write("".join(traceback.format_exception(error)))
        if said and (bundle := terminal.fields.get("bundle")):
            said.add_to(Path(bundle), formatting.command("pipe", *arguments))
        with suppress(BrokenPipeError):
            terminal.finish(
                None if follows and status == INTERRUPTED else message, is_fault=status != INTERRUPTED
            )
    return status


def _attempt(terminal: Terminal, arguments: list[str]) -> Exception | None:
    command = terminal.command
    try:
        with events.listening(terminal), redirect_stdout(sys.stderr if terminal.as_json else sys.stdout):
            plugins.import_from_environment()
            app = app_for(command if arguments[:1] == [command] else "")
            if app(arguments, prog_name="pipe", standalone_mode=False, obj=terminal) == INTERRUPTED:
                raise KeyboardInterrupt
    except (KeyboardInterrupt, typer.Abort):
        return Stopped("Interrupted. The files that were finished are kept.")
    except Exception as error:
        return error
    return None


def _with_config(command: str, arguments: list[str]) -> list[str]:
    if command not in commands.BY_NAME or not any(word.startswith("--config") for word in arguments):
        return arguments
    after = arguments.index(command) + 1
    group: Any = typer.main.get_command(app_for(command))
    return [*arguments[:after], *config.expand(arguments[after:], group.commands[command].params)]


def _prepare_process() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that drafts and children are cleaned up
    reading.allow_large_images()
    for stream in (sys.stdout, sys.stderr):  # Windows would write to a file in its code page
        stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")  # type: ignore[union-attr]
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _as_pipe_error(error: Exception, command: str) -> PipeError:
    if hasattr(error, "format_message"):  # a usage error, whose class differs between versions of typer
        cause = " ".join(error.format_message().split())
        usage = f"pipe {command} --help" if command in commands.BY_NAME else "pipe --help"
        return BadInput(f"{cause}{'' if cause.endswith(('.', '?')) else '.'} See `{usage}`.")
    return to_pipe_error(error) or PipeError(
        f"Internal error ({summarize(error)}). Run again with --debug, and report the traceback."
    )
