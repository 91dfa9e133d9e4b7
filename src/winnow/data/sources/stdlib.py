"""Make the source `python-stdlib`: instruction-and-answer rows from the running Python's documented functions."""

import ast
import sysconfig
import textwrap
import tokenize
from collections.abc import Iterator
from pathlib import Path

NAME = "python-stdlib"

# Tests, third-party code, and what distributions package apart, so that one Python version gives one set.
_LEFT_OUT = {
    *("test", "tests", "site-packages", "dist-packages", "__pycache__"),
    *("idlelib", "tkinter", "turtledemo", "lib2to3", "distutils", "ensurepip", "venv"),
}
_BODY_LINES = range(3, 61)


def stdlib_rows() -> Iterator[dict[str, str]]:
    root = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in root.iterdir() if path.is_dir() and path.name not in _LEFT_OUT]
    for path in sorted([*root.glob("*.py"), *(file for folder in packages for file in folder.rglob("*.py"))]):
        if _LEFT_OUT.isdisjoint(path.relative_to(root).parts):
            with tokenize.open(path) as file:
                yield from _documented_functions(file.read())


def _documented_functions(source: str) -> Iterator[dict[str, str]]:
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.FunctionDef) or not (description := ast.get_docstring(node)):
            continue
        docstring = node.body[0]
        body = lines[docstring.end_lineno : node.end_lineno]
        if len(body) in _BODY_LINES:
            code = textwrap.dedent("\n".join([*lines[node.lineno - 1 : docstring.lineno - 1], *body]))
            yield {
                "instruction": f"Write a Python function `{node.name}` to this description:\n\n{description}",
                "output": f"```python\n{code}\n```",
            }
