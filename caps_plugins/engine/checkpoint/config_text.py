"""A parser for the config text in mmengine's checkpoints, which executes nothing."""

import ast
from typing import Any


def parse_config_text(text: str) -> dict[str, Any] | None:
    """Return the values that the output of `Config.pretty_text` assigns.

    Literals and `dict(...)` calls become values. Any other expression stays source text.

    Returns:
        The values by name, or `None` if `text` is not valid Python.
    """
    try:
        return {
            ast.unparse(statement.targets[0]): _convert_node(statement.value)
            for statement in ast.parse(text).body
            if isinstance(statement, ast.Assign)
        }
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _convert_node(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[argument], keywords=[]):
            return _convert_node(argument)
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _convert_node(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            items = zip(keys, values, strict=True)
            return {key and _convert_node(key): _convert_node(value) for key, value in items}
        case ast.List(elts=elements):
            return list(map(_convert_node, elements))
        case ast.Tuple(elts=elements):
            return tuple(map(_convert_node, elements))
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)
