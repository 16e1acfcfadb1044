"""Tells from a handler's source whether it is a typed one with `predict_batch`.

A model's batch size is settled before any worker has imported its handler, and the front runs no code of a model's.
"""

import ast
import builtins
import sys
from pathlib import Path

_ENTRY, _TORCHSERVES_ENTRY = "predict_batch", "handle"
# No class of these has a `handle` that would make its subclass a TorchServe handler.
_PLAIN_LIBRARIES = {*sys.stdlib_module_names, "pydantic", "torch", "typing_extensions"}
_LARGEST_SOURCE = 1 << 20


def takes_batches(handler: str, directory: Path | None) -> bool:
    """False if there is any doubt, since a TorchServe handler may read only the first request of a batch."""
    file, _, name = handler.partition(":")
    if not (directory and (tree := _parsed(directory, file.removesuffix(".py") + ".py"))):
        return False
    try:
        if _may_have_handle(tree):
            return False
    except RecursionError:
        return False
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    if not {_root(base) for each in classes for base in each.bases} <= _plain_names(tree, classes):
        return False
    if name and name != _ENTRY:
        return any(each.name == name and _has_entry(each) for each in classes)
    return _has_entry(tree) or (not name and any(map(_has_entry, classes)))


def _parsed(directory: Path, path: str) -> ast.Module | None:
    """The worker reports whatever is wrong with the file."""
    try:
        file = directory / path if (directory / path).is_file() else directory / Path(path).name
        return ast.parse(file.read_bytes()) if file.is_file() and file.stat().st_size <= _LARGEST_SOURCE else None
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _may_have_handle(node: ast.AST) -> bool:
    """Whether it defines, assigns or imports that name. A function's own variables do not count."""
    is_assigned = isinstance(getattr(node, "ctx", None), ast.Store)
    names = [getattr(node, field, None) for field in (("id", "attr") if is_assigned else ("name", "asname"))]
    if _TORCHSERVES_ENTRY in names or "*" in names:
        return True
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return any(isinstance(each, ast.Global) and _TORCHSERVES_ENTRY in each.names for each in ast.walk(node))
    return any(map(_may_have_handle, ast.iter_child_nodes(node)))


def _plain_names(tree: ast.Module, classes: list[ast.ClassDef]) -> set[str]:
    """The names from which a class cannot inherit a `handle`."""
    plain, others = {*vars(builtins), *(each.name for each in classes)}, set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                library = (getattr(node, "module", None) or alias.name).partition(".")[0]
                is_plain = library in _PLAIN_LIBRARIES and not getattr(node, "level", 0)
                (plain if is_plain else others).add(alias.asname or alias.name.partition(".")[0])
    return plain - others


def _root(base: ast.expr) -> str:
    """The `torch` of `torch.nn.Module`."""
    while isinstance(base, ast.Attribute | ast.Subscript):
        base = base.value
    return base.id if isinstance(base, ast.Name) else ""


def _has_entry(holder: ast.Module | ast.ClassDef) -> bool:
    functions = (node for node in holder.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return any(each.name == _ENTRY and _takes_only_lists(each.args) for each in functions)


def _takes_only_lists(arguments: ast.arguments) -> bool:
    """TorchServe may be told to call a function of any name, but then its second parameter is the context."""
    taken = [each for each in (*arguments.args, *arguments.kwonlyargs) if each.arg not in ("self", "cls")]
    written = [ast.unparse(each.annotation).lower() if each.annotation else "" for each in taken]
    return all(any(word in each for word in ("list", "sequence", "iterable")) for each in written)
