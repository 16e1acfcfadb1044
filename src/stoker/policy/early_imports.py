"""Reads a model's source for the imports that a template can make before the model has ever loaded."""

import ast
import sys
from collections.abc import Callable, Iterator

from stoker.domain.tasks import task_with
from stoker.wire.orders import ImportStep

# Gives the source of one of the model's own modules, or None if the name is not the model's.
OwnSource = Callable[[str], bytes | None]

_SHIMS = ("ts", "mms", "model_archiver", "stoker", "stoker_sagemaker")
_TORCH_HANDLERS = ("base_handler", "vision_handler", "image_classifier", "image_segmenter", "object_detector")
_HARMLESS_CALLS = ("getLogger", "dirname", "abspath", "join", "getenv")
_PATCHING_CALLS = ("setattr", "delattr", "patch", "patch_all", "monkey_patch", "exec", "reload")


class _HandlerRuns(Exception):
    """From here on the model's own code may change how an import runs."""


def leading_imports(source: bytes, own_source: OwnSource) -> list[ImportStep]:
    """The libraries that the handler imports before it does anything else. No variable or patch can precede those."""
    steps: list[ImportStep] = []
    try:
        for step in _imports_in(source, own_source, set()):
            steps.append(step)
    except (_HandlerRuns, SyntaxError, ValueError, RecursionError):
        pass
    return list(dict.fromkeys(steps))


def library_steps(module: str, names: tuple[str, ...] = ()) -> list[ImportStep]:
    """With the package first, so that handlers that begin with different parts of it can share a template."""
    package = module.partition(".")[0]
    if module.removeprefix("ts.torch_handler.") in _TORCH_HANDLERS and package == "ts":
        return [("torch", (), None), (module, (), None)]
    if task := task_with(module):
        return [(library, (), None) for library in task.libraries]
    if package in sys.stdlib_module_names or package in _SHIMS:
        return []
    return [(package, (), None), (module, names, None)]


def patches_a_module(source: bytes) -> bool:
    """Whether it may change an imported module, which one that is imported later could then take a copy from."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return True
    aliases = (alias for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names)
    imported = {alias.asname or alias.name.partition(".")[0] for alias in aliases}
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = ast.unparse(node)
            # No import reads torch's switches, and the environment is compared at each import.
            if _root(node) in imported and not target.startswith(("torch.backends.", "os.environ[", "environ[")):
                return True
        elif isinstance(node, ast.Call):
            function = ast.unparse(node.func)
            if function.startswith(("sys.modules.", "sys.meta_path.")) and not function.endswith(".get"):
                return True
            is_on_self = bool(node.args) and _root(node.args[0]) == "self"
            if not is_on_self and any(part in _PATCHING_CALLS for part in function.split(".")):
                return True
    return False


def _imports_in(source: bytes, own_source: OwnSource, seen: set[str]) -> Iterator[ImportStep]:
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import):
            wanted: list[tuple[str, tuple[str, ...]]] = [(alias.name, ()) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            wanted = [(statement.module, tuple(alias.name for alias in statement.names if alias.name != "*"))]
        elif _does_nothing_else(statement):
            continue
        else:
            raise _HandlerRuns
        for module, names in wanted:
            package = module.partition(".")[0]
            if (own := own_source(package)) is None:
                yield from library_steps(module, names)
            elif package not in seen:
                seen.add(package)
                yield from _imports_in(own, own_source, seen)


def _does_nothing_else(statement: ast.AST) -> bool:
    """Than to bind a name of its own module."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        signature = filter(None, (statement.args, statement.returns))
        return all(map(_is_harmless_decorator, statement.decorator_list)) and all(map(_calls_nothing, signature))
    if isinstance(statement, ast.ClassDef):
        is_plain = not (statement.decorator_list or statement.keywords) and all(map(_calls_nothing, statement.bases))
        return is_plain and all(map(_does_nothing_else, statement.body))
    if isinstance(statement, ast.Assign):
        return all(isinstance(target, ast.Name) for target in statement.targets) and _calls_nothing(statement)
    if isinstance(statement, ast.AnnAssign):
        return isinstance(statement.target, ast.Name) and _calls_nothing(statement)
    return isinstance(statement, ast.Pass) or (isinstance(statement, ast.Expr) and _calls_nothing(statement))


def _is_harmless_decorator(decorator: ast.expr) -> bool:
    return ast.unparse(decorator) in ("staticmethod", "classmethod", "property")


def _calls_nothing(node: ast.AST) -> bool:
    calls = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
    return all(call.rpartition(".")[2] in _HARMLESS_CALLS for call in calls)


def _root(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
