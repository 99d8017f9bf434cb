"""Prints, as JSON, the facts that a program could rely on in whichever Matchyard is imported. Run it by its path.

Each key names one thing. A newer version is compatible if it has every key, with a value that `test_names.py` accepts.
"""

import ast
import enum
import importlib
import inspect
import json
import pkgutil
import sys

import click

PACKAGES = ["matchyard.client", "matchyard.common", "matchyard.protos"]


def modules():
    yield importlib.import_module("matchyard.storage.digests")
    for package in map(importlib.import_module, PACKAGES):
        yield package
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            yield importlib.import_module(found.name)


def own_names(module):
    """What a module defines or exports, and not what it merely imports."""
    yield from getattr(module, "__all__", ())
    for node in ast.parse(inspect.getsource(module)).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        for target in targets:
            for part in getattr(target, "elts", [target]):
                yield getattr(part, "id", None) or getattr(part, "name", "_")


def parameters(function):
    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return repr(value) if isinstance(value, str | int | float | tuple | None) else "some object"

    return [[one.name, one.kind.name, default(one.default)] for one in inspect.signature(function).parameters.values()]


def describe(path, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield path, {"parameters": parameters(value)}
    elif isinstance(value, enum.Enum):
        yield path, {"value": value.value}
    else:
        yield path, {"value": value} if isinstance(value, str) else {}
    if inspect.isclass(value) and value.__module__.startswith("matchyard."):
        ours = [kind for kind in value.__mro__ if kind.__module__.startswith("matchyard.")]
        names = {name for kind in ours for name in [*vars(kind), *inspect.get_annotations(kind)]}
        for name in sorted(names):
            if not name.startswith("_") or name in ("__init__", "__enter__", "__iter__"):
                member = getattr(value, name, None)
                yield from describe(f"{path}.{name}", None if inspect.isclass(member) else member)
        for base in value.__mro__[1:]:
            yield f"{path} is a {base.__name__}", {}


def describe_proto(path, holder, messages):
    """`holder` is a stub module or a message's class, and `messages` are the descriptors of those within it."""
    for name, descriptor in holder.DESCRIPTOR.enum_types_by_name.items():
        for member in descriptor.values:
            yield f"{path}.{name}.{member.name}", {"value": [getattr(holder, name).Value(member.name), member.number]}
            yield f"{path}.{member.name}", {"value": getattr(holder, member.name)}
    for name in messages:
        kind = getattr(holder, name)
        yield f"{path}.{name}", {"value": kind.DESCRIPTOR.full_name}
        for field in kind.DESCRIPTOR.fields:
            target = field.message_type or field.enum_type
            yield f"{path}.{name}.{field.name}", {"value": [field.number, field.type, target and target.full_name]}
        yield from describe_proto(f"{path}.{name}", kind, kind.DESCRIPTOR.nested_types_by_name)


def python_names(with_imported):
    for module in modules():
        path = module.__name__
        yield path, {}
        if path.endswith("_pb2"):
            yield from describe_proto(path, module, module.DESCRIPTOR.message_types_by_name)
            for service in module.DESCRIPTOR.services_by_name.values():
                for method in service.methods:
                    kinds = [method.input_type.full_name, method.output_type.full_name]
                    yield method.full_name, {"value": [*kinds, method.client_streaming, method.server_streaming]}
            continue
        for name in {*own_names(module), *(vars(module) if with_imported else ())}:
            if not name.startswith("_") and hasattr(module, name):
                yield from describe(f"{path}.{name}", getattr(module, name))


def commands(command, path="matchyard", parent=None):
    """Yields each command's path, the command, and its context."""
    context = command.context_class(command, parent, path)
    yield path, command, context
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}", context)


def command_line():
    from matchyard.cli.main import cli

    for path, command, context in commands(cli):
        required = [one.opts[0] for one in command.params if one.required and isinstance(one, click.Option)]
        arguments = [one for one in command.params if isinstance(one, click.Argument)]
        yield path, {"required": required + [one.name for one in arguments if one.required]}
        for number, argument in enumerate(arguments, 1):
            yield f"{path}, argument {number}", {"value": argument.nargs}
        for option in command.get_params(context):
            if isinstance(option, click.Option):
                for flag in option.opts + option.secondary_opts:
                    repeats = {"repeats": True} if option.multiple else {}  # A flag may begin to repeat.
                    yield f"{path} {flag}", {"value": [option.is_flag, option.nargs, option.envvar], **repeats}
                    for choice in getattr(option.type, "choices", ()):
                        yield f"{path} {flag} {choice}", {}


if __name__ == "__main__":
    print(json.dumps(dict([*python_names("--with-imported" in sys.argv), *command_line()])))
