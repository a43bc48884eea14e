"""What users can depend on, as lines of text. An addition only adds lines."""

import dataclasses
import importlib
import inspect

import typer.main
from pydantic import BaseModel

from materializer.cli.app import app
from materializer.views.definition import Definition

_MODULES = "materializer materializer.sync materializer.web materializer.local storage storage.sync".split()
_PLAIN = (type(None), bool, int, float, str, tuple, list)


def surface():
    lines = [*_model_lines("a view", Definition), *_command_lines()]
    for module in map(importlib.import_module, _MODULES):
        for name in module.__all__:
            lines += _lines(f"{module.__name__}.{name}", getattr(module, name))
    return sorted(set(lines))


def _lines(name, thing):
    yield name
    if not inspect.isclass(thing):
        yield from _signature_lines(name, thing)
    elif issubclass(thing, BaseModel):
        yield from _model_lines(name, thing)
    else:
        yield from _class_lines(name, thing)


def _class_lines(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.split(".")[0] in ("materializer", "storage")]
    if issubclass(cls, Exception):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-2])
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
    if issubclass(cls, tuple):
        yield f"{name} unpacks as {', '.join(cls._fields)}"
    constructors = [vars(base)["__init__"] for base in own if "__init__" in vars(base)]
    if constructors:
        yield from _signature_lines(name, constructors[0])
        if inspect.getfullargspec(constructors[0]).varkw:  # its options are those of its bases
            yield from (
                line for base in constructors[1:] for line in _signature_lines(name, base) if "=" in line
            )
    for member in {member for base in own for member in vars(base)}:
        if not member.startswith("_") or member in ("__enter__", "__aenter__", "__bool__"):
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(cls, member)):
                yield from _signature_lines(f"{name}.{member}", method)


def _signature_lines(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = ", ".join(each.name for each in named if each.default is each.empty)
    yield f"{name}({required}){' is awaited' if inspect.iscoroutinefunction(function) else ''}"
    for place, each in enumerate(named, 1):
        if each.default is not each.empty:
            yield f"{name} takes {each.name}={_spelt(each.default)}"
            if each.kind != each.KEYWORD_ONLY:
                yield f"{name} takes {each.name} in place {place}"


def _model_lines(name, model):
    for field, info in model.model_fields.items():
        yield f"{name} takes {info.alias or field}={_spelt(info.default)}"


def _command_lines():
    for name, command in typer.main.get_command(app).commands.items():
        needed = sum(each.required for each in command.params)
        taken = sum(each.param_type_name == "argument" for each in command.params)
        # A call with an argument that has since become optional still works.
        yield from (
            f"$ materializer {name} needs {n} arguments" for n in range(needed, max(needed, taken) + 1)
        )
        for each in command.params:
            flags = [flag for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")]
            yield from (f"$ materializer {name} takes {flag}={_spelt(each.default)}" for flag in flags)


def _spelt(default):
    return repr(default) if isinstance(default, _PLAIN) else "..."
