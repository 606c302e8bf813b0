"""The public surface as the code has it today: a line for each function, flag, object or input."""

import argparse
import inspect
import re

import lora_spectra
from lora_spectra import kernels
from lora_spectra.cli.arguments import build_parser

# What decides whether a stored workflow is still taken, and what it means.
_WIDGET = ("default", "min", "max")
_KINDS = {bool: "bool", int: "number", float: "number", str: "text", dict: "object"}


def _signature(function):
    signature = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return signature.replace(parameters=bare, return_annotation=signature.empty)


def python():
    for module in (lora_spectra, kernels):
        for name in module.__all__:
            value = getattr(module, name)
            called = callable(value) and value is not lora_spectra.Lora  # only functions make one
            yield f"{module.__name__}.{name}{_signature(value) if called else ''}"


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
        yield f"{name} {'always runs, ' * node.OUTPUT_NODE}gives {', '.join(outputs)}"


def node_inputs(lines):
    """The names of the inputs in these lines of `nodes()`, by node and group."""
    found = {}
    for line in lines:
        if match := re.match(r"(LoraSpectra\w+) (required|optional) (\w+):", line):
            found.setdefault(match.group(1, 2), {})[match[3]] = None
    return {key: list(names) for key, names in found.items()}


def fields(place, value, closed=()):
    """A line for this JSON object and for each inside it, but for those in the fields `closed`."""
    yield f"{place}: " + " ".join(f"{key}={_kind(value[key])}" for key in sorted(value))
    for key in sorted(value.keys() - {*closed}):
        inner = value[key][0] if isinstance(value[key], list) and value[key] else value[key]
        if isinstance(inner, dict):
            yield from fields(f"{place}.{key}", inner)


def grew(old, new):
    """Whether a line only gained: keyword-only arguments, fields, or choices after its own."""
    if "*, " in old and not new.startswith(old.partition("*, ")[0] + "*, "):
        return False
    if (choices := re.search(r" \S+\|\S+", old)) and choices[0] not in new:
        return False
    had, has = (re.findall(r"[^\s|,()]+", line) for line in (old, new))
    return had == [word for word in has if word in had]


def _kind(value):
    if isinstance(value, list):
        return f"[{_kind(value[0] if value else '')}]"  # only lists of text are left empty
    return "null" if value is None else _KINDS[type(value)]
