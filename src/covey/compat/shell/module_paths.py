"""Reads the `python -c` one-liners with which scripts locate a module's file. The code is parsed, and never run."""

import ast
import posixpath
import warnings


def printed_path(code: str, packages: str) -> str | None:
    """Returns the path that imports and one `print` would give, if it lies in `packages`. None for any other code.

    `packages` stands for the folder in which Python's packages are installed.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            *imports, last = ast.parse(code.strip()).body
    except (SyntaxError, ValueError, MemoryError):
        return None
    names: dict[str, str] = {}  # a name in the code: the dotted name that it stands for
    for statement in imports:
        if isinstance(statement, ast.Import):
            names |= {each.asname: each.name for each in statement.names if each.asname}
        elif isinstance(statement, ast.ImportFrom):
            names |= {each.asname or each.name: f"{statement.module}.{each.name}" for each in statement.names}
        else:
            return None
    match last:
        case ast.Expr(ast.Call(ast.Name("print"), [argument], [])):
            path = _evaluate(argument, names, packages)
            return path if path and path.startswith(packages) else None
    return None


def _evaluate(node: ast.expr, names: dict[str, str], packages: str) -> str | None:
    """Returns the text of an expression that builds a path, or None."""

    def dotted(expression: ast.expr) -> str:
        first, dot, rest = ast.unparse(expression).partition(".")
        return names.get(first, first) + dot + rest

    def file_of(module: str) -> str:
        # Whether a submodule is a package cannot be told without importing it. Entry points are plain modules.
        return f"{packages}/{module.replace('.', '/')}" + (".py" if "." in module else "/__init__.py")

    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Attribute(ast.Call(function, [ast.Constant(str(module))]), "origin" | "__file__"):
            return file_of(module) if dotted(function).endswith((".find_spec", ".import_module")) else None
        case ast.Attribute(ast.Name() | ast.Attribute() as module, "__file__"):
            return file_of(dotted(module))
        case ast.Subscript(ast.Attribute(ast.Name() | ast.Attribute() as module, "__path__"), ast.Constant(0)):
            return f"{packages}/{dotted(module).replace('.', '/')}"
        case ast.Call(function, [module], []) if dotted(function) in ("inspect.getfile", "inspect.getsourcefile"):
            return file_of(dotted(module))
        case ast.Attribute(path, "parent"):
            function_name, arguments = "os.path.dirname", [path]
        case ast.BinOp(left, ast.Add() | ast.Div() as operator, right):
            function_name, arguments = "+" if isinstance(operator, ast.Add) else "os.path.join", [left, right]
        case ast.Call(function, [_, *_] as arguments, []):
            function_name = dotted(function)
        case _:
            return None
    texts = [part for each in arguments if (part := _evaluate(each, names, packages)) is not None]
    if len(texts) < len(arguments):
        return None
    match function_name:
        case "+":
            return "".join(texts)
        case "os.path.dirname":
            return posixpath.dirname(texts[0])
        case "os.path.join" | "os.path.abspath" | "os.path.realpath" | "pathlib.Path" | "str":
            return posixpath.join(*texts)
    return None
