"""Turns settings classes into flags, so that each setting is declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import SettingsError

from memetag.models.errors import SetupError
from memetag.models.settings import ENV_PREFIX, Settings


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each `Settings` parameter of a command with one flag for each of its fields."""
    signature = inspect.signature(command, eval_str=True)
    groups = {
        name: p.annotation
        for name, p in signature.parameters.items()
        if inspect.isclass(p.annotation) and issubclass(p.annotation, Settings)
    }
    fields = {name: f for group in groups.values() for name, f in group.model_fields.items()}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        flags = {name: value for name in fields if (value := arguments.pop(name)) is not None}
        command(**arguments, **{name: _load(group, flags) for name, group in groups.items()})

    parameters = [
        *(p for name, p in signature.parameters.items() if name not in groups),
        *(_flag(name, field) for name, field in fields.items()),
    ]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    # Values stay text here: pydantic parses them, so a flag and its variable fail alike.
    kind: Any = str | None
    metavar: str | None = name.rsplit("_", 1)[-1].upper()
    if field.annotation is bool:
        kind, metavar = bool | None, None
    elif get_origin(field.annotation) in (list, tuple):
        kind = list[str] | None
    elif get_origin(field.annotation) is Literal:
        metavar = "|".join(get_args(field.annotation))
    shown = isinstance(field.default, str | int | float) and field.default != ""
    default = f"; default: {field.default}" if shown else ""
    option = typer.Option(
        help=f"{field.description or ''} [{ENV_PREFIX}{name.upper()}{default}]",
        metavar=metavar,
        show_default=False,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


def _load(group: type[Settings], flags: dict[str, Any]) -> Settings:
    try:
        return group(**{name: flags[name] for name in group.model_fields if name in flags})
    except SettingsError as error:
        raise SetupError(f"{error}: check its {ENV_PREFIX}* variable.") from error
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["loc"]:
            name = str(problem["loc"][0])
            message = f"--{name.replace('_', '-')} (or {ENV_PREFIX}{name.upper()}): {message}"
        raise SetupError(message) from None
