"""Print docs/api.md from the docstrings, in the sections that onnxpass/api.py has."""

import ast
import enum
import inspect
import itertools
import re
import textwrap

import onnxpass
import onnxpass.api
import onnxpass.testing

HEAD = """# Python API

`make docs` writes this page from the docstrings. These names of `onnxpass` are public, with their
members that have no underscore, and so are the [pass classes](passes.md) of `onnxpass_passes`. The
modules behind them are not public."""

# The types in the last section are needed only to annotate, so their members are not listed.
BRIEF = "Further types in signatures"


def sections():
    """Each heading with its names and things. The comments in `__all__` are the headings."""
    listing = inspect.getsource(onnxpass.api).partition("__all__ = [")[2].partition("\n")[2]
    for heading, names in re.findall(r"# (.+)\n((?:\s+\".+\n)+)", listing):
        if heading == BRIEF:
            yield "Tests", members_of(onnxpass.testing, "testing.")
        found = []
        for name in re.findall(r"\w+", names):
            thing = getattr(onnxpass, name)
            found.append((name, thing))
            if inspect.ismodule(thing):
                found += members_of(thing, f"{name}.")
        yield heading, found


def members_of(module, prefix):
    return [(prefix + name, getattr(module, name)) for name in module.__all__]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("onnxpass")


def assignments(body):
    """Each name that a module or class assigns, with its statement and the string below that."""
    for statement, following in itertools.pairwise([*body, None]):
        match statement:
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                is_doc = isinstance(getattr(following, "value", None), ast.Constant)
                has_doc = isinstance(following, ast.Expr) and is_doc
                yield name, statement, inspect.cleandoc(following.value.value) if has_doc else ""


def parsed(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body


def call(name, function):
    """A signature without its annotations, which the docstring and the editor give better."""
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty, default=p.default if is_plain(p.default) else _Elided())
        for p in signature.parameters.values()
        if p.name not in ("self", "cls") and not p.name.startswith("_")
    ]
    result = signature.return_annotation
    shown = "" if inspect.isclass(function) or result in (signature.empty, "None") else result
    return f"{name}{inspect.Signature(bare)}" + (f" -> {shown}" if shown else "")


class _Elided:
    def __repr__(self):
        return "..."


def is_plain(default):
    plain = (bool, int, float, str, type(None))
    return default is inspect.Parameter.empty or default == () or type(default) in plain


def prose(doc):
    """A docstring as Markdown, with a list for its arguments and errors."""
    blocks = []
    for block in re.split(r"\n\n(?=\S)", doc):
        title, _, rest = block.partition(":\n")
        if title == "Returns":
            blocks.append("Returns: " + " ".join(rest.split()))
        elif title in ("Args", "Raises"):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(rest))
            pairs = (" ".join(entry.split()).partition(": ") for entry in entries)
            verb = "Raises " if title == "Raises" else ""
            blocks.append("\n".join(f"- {verb}`{name}`: {text}" for name, _, text in pairs))
        else:
            blocks.append(block)
    return "\n\n".join(blocks)


def member_lines(cls):
    """One line for each public field, property and method, and for those of private bases."""
    lines = {}
    public = [getattr(onnxpass, name) for name in onnxpass.__all__]
    for base in cls.__mro__:
        if not is_ours(base) or (base is not cls and any(base is thing for thing in public)):
            continue
        for name, _, doc in assignments(parsed(base)[0].body):
            lines.setdefault(name, (name, doc))
        for name, member in vars(base).items():
            getter = getattr(member, "fget", None) or getattr(member, "func", None)
            function = getattr(member, "__func__", member)
            if getter or inspect.isfunction(function):
                label = name if getter else call(name, function)
                lines.setdefault(name, (label, inspect.getdoc(getter or function) or ""))
    for name, (label, doc) in lines.items():
        if not name.startswith("_"):
            first, _, rest = prose(doc).partition("\n\n")
            text = f"- `{label}`" + (f": {' '.join(first.split())}" if first else "")
            yield text + ("\n\n" + textwrap.indent(rest, "  ") + "\n" if rest else "")


def definition(name):
    """The text of an alias or a constant, and the string below it."""
    module, _, own = name.rpartition(".")
    home = getattr(onnxpass, module) if module else __import__(onnxpass._homes()[own], fromlist="_")
    for assigned, statement, doc in assignments(parsed(home)):
        if assigned == own:
            return f"`{name} = {ast.unparse(statement.value)}`", doc
    return f"`{name}`", ""


def entry(name, thing, *, brief):
    yield f"### {name}"
    if inspect.ismodule(thing):
        yield inspect.getdoc(thing)
    elif inspect.isclass(thing) and is_ours(thing):
        is_made_by_callers = not brief and not issubclass(thing, BaseException | enum.Enum)
        if is_made_by_callers and inspect.signature(thing).parameters.keys() - {"args", "kwargs"}:
            yield f"`{call(name, thing)}`"
        if issubclass(thing, BaseException):
            yield f"A kind of `{thing.__base__.__name__}`."
        yield prose(inspect.cleandoc(thing.__doc__ or ""))
        if not brief:
            yield "\n".join(member_lines(thing)).rstrip()
    elif inspect.isfunction(inspect.unwrap(thing)):
        yield f"`{call(name, thing)}`"
        yield prose(inspect.getdoc(thing))
    else:
        yield from definition(name)


def page():
    yield HEAD
    for heading, things in sections():
        yield f"## {heading}"
        for name, thing in things:
            yield from filter(None, entry(name, thing, brief=heading == BRIEF))


if __name__ == "__main__":
    print(*page(), sep="\n\n")
