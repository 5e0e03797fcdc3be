"""Lets a command take a group of flags as one argument, so that each flag is declared once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


@dataclasses.dataclass
class _EveryCommand:
    json: Annotated[bool, typer.Option("--json", help="Print one JSON document on standard output.")] = False
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks and libraries' logs.")] = False


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as typer sees it: no Terminal, and each dataclass parameter replaced by its fields."""
    _, *own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)}

    def fields(group: Any) -> list[inspect.Parameter]:
        return list(inspect.signature(group).parameters.values())

    @functools.wraps(command)
    def expanded(context: typer.Context, **flags: Any) -> None:
        made = {
            name: group(**{f.name: flags[f.name] for f in fields(group)}) for name, group in groups.items()
        }
        command(context.obj, **{p.name: made[p.name] if p.name in made else flags[p.name] for p in own})

    parameters = [inspect.Parameter("context", _KEYWORD, annotation=typer.Context)]
    for parameter in own:
        parameters += fields(groups[parameter.name]) if parameter.name in groups else [parameter]
    parameters += fields(_EveryCommand)
    expanded.__signature__ = inspect.Signature([p.replace(kind=_KEYWORD) for p in parameters])  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
