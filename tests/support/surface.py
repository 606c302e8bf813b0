"""The public surface as the code has it today: a line for each function, flag, object or input."""

import argparse
import inspect

import lora_spectra
from lora_spectra import kernels
from lora_spectra.cli.arguments import build_parser

# What decides whether a stored workflow is still taken, and what it means.
_WIDGET = ("default", "min", "max")
_KINDS = {bool: "bool", int: "number", float: "number", str: "text", dict: "object"}
# Keywords that a function gained after the first release. They get lines of their own, so that the
# line that was promised stays as it is.
_GAINED = {"convert": ("loader", "model")}


def _signature(function):
    signature, gained = inspect.signature(function), _GAINED.get(function.__name__, ())
    bare = [
        x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name not in gained
    ]
    return signature.replace(parameters=bare, return_annotation=signature.empty)


def python():
    for module in (lora_spectra, kernels):
        for name in module.__all__:
            value = getattr(module, name)
            called = callable(value) and value is not lora_spectra.Lora  # only functions make one
            yield f"{module.__name__}.{name}{_signature(value) if called else ''}"
            for keyword in _GAINED.get(name, ()):
                found = inspect.signature(value).parameters[keyword]
                kind, default = found.kind.description, found.default
                yield f"{module.__name__}.{name} takes {kind} {keyword}={default!r}"


def command_line():
    def arguments(words, parser):
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for verb, inner in action.choices.items():
                    yield from arguments(f"{words} {verb}", inner)
            elif action.dest != "help":
                yield " ".join([words, *described(action)])

    def described(action):
        yield from action.option_strings or [action.metavar]
        if action.choices:
            yield "|".join(action.choices)
        elif action.option_strings and action.nargs != 0:
            yield "VALUE"
        if action.nargs == "+":
            yield "..."
        if action.option_strings and action.required:
            yield "required"
        if action.nargs != 0 and action.default is not None:
            yield f"default={action.default!r}"

    # Positional arguments are listed in their order.
    return arguments("lora-spectra", build_parser())


def nodes():
    for name, node in lora_spectra.NODE_CLASS_MAPPINGS.items():
        for group, inputs in node.INPUT_TYPES().items():
            for field, (kind, options) in inputs.items():
                kind = kind if isinstance(kind, str) else "|".join(kind) or "FILE"
                limits = "".join(f" {key}={options[key]!r}" for key in _WIDGET if key in options)
                yield f"{name} {group} {field}: {kind}{limits}"
        outputs = map("{}: {}".format, node.RETURN_NAMES, node.RETURN_TYPES)
        yield f"{name} {'always runs, ' * hasattr(node, 'OUTPUT_NODE')}gives {', '.join(outputs)}"


def fields(place, value, closed=()):
    """A line for this JSON object and for each inside it, but for those in the fields `closed`."""
    yield f"{place}: " + " ".join(f"{key}={_kind(value[key])}" for key in sorted(value))
    for key in sorted(value.keys() - {*closed}):
        inner = value[key][0] if isinstance(value[key], list) and value[key] else value[key]
        if isinstance(inner, dict):
            yield from fields(f"{place}.{key}", inner)


def _kind(value):
    if isinstance(value, list):
        return f"[{_kind(value[0] if value else '')}]"  # only lists of text are left empty
    return "null" if value is None else _KINDS[type(value)]
