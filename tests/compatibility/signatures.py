"""The declarations behind each name in `matchyard.client`, read from the source so that aliases keep their names."""

import ast
import functools
import importlib
import inspect

import matchyard.client

# A `Client` makes these, so their constructors are not public.
MADE_BY_CLIENT = {"Builds", "Cache", "Jobs", "Fleet", "Pipeline", "Step"}


@functools.cache
def _source(module):
    return ast.parse(inspect.getsource(module))


def _name(node):
    if isinstance(node, ast.AnnAssign | ast.Assign):
        return ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
    return getattr(node, "name", None)


def home(module, name):
    """The statement and the module that define a name that `module` uses. None if it comes from outside Matchyard."""
    for node in _source(module).body:
        if _name(node) == name:
            return node, module
    for node in ast.walk(_source(module)):
        if isinstance(node, ast.ImportFrom) and node.level and name in (alias.name for alias in node.names):
            return home(importlib.import_module("." * node.level + (node.module or ""), module.__package__), name)
    return None


def declarations(name):
    """Yields an alias, or else each public field, member and method of a class, with the module that it is in."""
    node, module = home(matchyard.client, name)
    if not isinstance(node, ast.ClassDef):
        yield node, module
        return
    special = {"_", "__enter__"} | (set() if name in MADE_BY_CLIENT else {"__init__"})
    for kind in getattr(matchyard.client, name).__mro__:
        if kind.__module__.startswith("matchyard."):
            node, module = home(inspect.getmodule(kind), kind.__name__)
            for member in node.body:
                if _name(member) in special or not (_name(member) or "_").startswith("_"):
                    yield member, module


def annotations(declaration):
    if isinstance(declaration, ast.FunctionDef):
        arguments = [node.annotation for node in ast.walk(declaration.args) if isinstance(node, ast.arg)]
        found = filter(None, [*arguments, declaration.returns])
        return [ast.parse(node.value) if isinstance(getattr(node, "value", 0), str) else node for node in found]
    if isinstance(declaration, ast.AnnAssign):
        return [declaration.value if ast.unparse(declaration.annotation) == "TypeAlias" else declaration.annotation]
    return []


def text(declaration):
    if not isinstance(declaration, ast.FunctionDef):
        return ast.unparse(declaration)
    decorators = "".join(f"@{ast.unparse(decorator)} " for decorator in declaration.decorator_list)
    return f"{decorators}{declaration.name}({ast.unparse(declaration.args)}) -> {ast.unparse(declaration.returns)}"
