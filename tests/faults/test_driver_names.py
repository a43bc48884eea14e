import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
OURS = ("materializer", "storage", "benchmarks", "examples")


def nodes_under(directory):
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield path, node


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_used(node):
    """On anything but `self`: attributes, also by their name in a text, and imports."""
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
        return [node.attr]
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
        return [argument.value for argument in node.args[1:2] if isinstance(argument, ast.Constant)]
    if isinstance(node, ast.Import):
        return [part for alias in node.names for part in alias.name.split(".")]
    if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ("pymongo", "motor", "bson"):
        return [*node.module.split("."), *(alias.name for alias in node.names)]
    return []


def names_defined(node):
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        return [node.attr] if getattr(node.value, "id", None) == "self" else []
    if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
        return [node.target.id]
    return [node.name] if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []


def test_no_file_uses_a_private_name_that_it_does_not_define():
    """So none uses one of PyMongo's or Motor's. Those of a named tuple are public."""
    nodes = [found for package in OURS for found in nodes_under(ROOT / package)]
    defined = {(path, name) for path, node in nodes for name in names_defined(node)}
    used = {(path, name) for path, node in nodes for name in names_used(node) if is_private(name)}
    assert not {
        (path, name) for path, name in used - defined if name not in ("_replace", "_asdict", "_fields")
    }
