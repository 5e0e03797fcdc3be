"""Makes a typer command from declared options. Typer splits the words, and the options' kinds parse them."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from stages.cli.registry import Command
from stages.common.declarations import Group, Option, OptionSet, OptionValues
from stages.common.option_kinds import Switch


def add_command(app: typer.Typer, name: str, command: Command) -> None:
    def callback(context: typer.Context, **words: Any) -> None:
        command.function(context.obj, parse_words(command.options, words))

    parameters = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    parameters += [_parameter(option) for option in command.options]
    callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name, cls=_GroupedHelp, help=inspect.getdoc(command.function))(callback)


def parse_words(options: OptionSet, words: dict[str, Any]) -> OptionValues:
    """Parse what typer found for each option: a string, a list of strings, a bool, or nothing."""
    values = {}
    for option in options:
        word = words.get(option.name)
        kind = option.kind
        if isinstance(kind, Switch):
            if word or (word is False and kind.has_negative):
                values[option.name] = word
        elif kind.is_repeated:
            if word:
                values[option.name] = kind.from_python(option.name, word)
        elif word is not None:
            values[option.name] = kind.from_text(option.name, word)
    return OptionValues(values)


class _GroupedHelp(TyperCommand):
    """Lists the flags under their groups' titles, which typer does only in its rich boxes."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        pieces = ["[OPTIONS]"]
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                pieces.append(f"{parameter.metavar}" if parameter.required else f"[{parameter.metavar}]")
        return pieces

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows_by_title: dict[str, list[tuple[str, str]]] = {group.value: [] for group in Group}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if parameter.param_type_name == "argument":  # typer would add its Python type
                row = (str(parameter.metavar), getattr(parameter, "help", ""))
            if row:
                title = getattr(parameter, "rich_help_panel", None) or Group.GENERAL.value
                rows_by_title[title].append(row)
        width = max(len(flag) for rows in rows_by_title.values() for flag, _ in rows)
        for title, rows in rows_by_title.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl([(flag.ljust(width), text) for flag, text in rows], col_max=width)


def _parameter(option: Option) -> inspect.Parameter:
    kind = option.kind
    display: dict[str, Any] = {
        "help": _help(option),
        "hidden": option.hidden,
        "rich_help_panel": option.group.value,
        "show_default": False,
    }
    word_type: Any = list[str] if kind.is_repeated else str
    if option.group is Group.ARGUMENTS:
        declaration = typer.Argument(metavar=_metavar(option), **display)
    elif isinstance(kind, Switch):
        word_type = bool
        negative = f"/--no-{option.flag.removeprefix('--')}" if kind.has_negative else ""
        declaration = typer.Option(option.flag + negative, **display)
    else:
        declaration = typer.Option(option.flag, metavar=_metavar(option), **display)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if option.required else None,
        annotation=Annotated[word_type, declaration],
    )


def _metavar(option: Option) -> str:
    metavar = option.metavar or option.kind.metavar
    return f"{metavar},..." if option.kind.is_list and not option.single else metavar


def _help(option: Option) -> str:
    sentences = [option.help]
    choices = option.choices() if callable(option.choices) else option.choices
    if choices:
        sentences.append(f"Choices: {', '.join(choices)}.")
    default = option.shown_default or option.default
    if default:
        sentences.append(f"Default: {_spell(default)}.")
    return " ".join(sentences)


def _spell(default: object) -> str:
    if default is True:
        return "on"
    if isinstance(default, float):
        return f"{default:g}"
    if isinstance(default, tuple):
        return ",".join(default)
    return default.as_posix() if isinstance(default, Path) else str(default)
