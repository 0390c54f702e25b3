"""What the installed onnxpass offers to programs, as facts of one line each.

The facts are public names and members, the place and default of each parameter, passes and their
options, each command's flags, and the keys of JSON results. To record a release:

    python tests/interface_facts.py > tests/released/VERSION/interface.txt
"""

import contextlib
import inspect
import io
import json
import re
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import onnxpass
import onnxpass.testing
import onnxpass_passes
from onnxpass.cli.entry import COMMANDS

MODEL = '<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y) { a = Identity(x) y = Neg(a) }'


def parameters(label, function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    for place, p in enumerate(found):
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
            yield f"{label} takes {p.name} at place {place}"
        else:
            yield f"{label} takes {p.name}"
        if p.kind is p.POSITIONAL_OR_KEYWORD:
            yield f"{label} takes {p.name}"
        if p.default is not p.empty:
            yield f"{label} may omit {p.name}"
        if isinstance(p.default, bool | int | float | str):
            yield f"{label} has {p.name}={p.default!r}"


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("onnxpass")


def described(label, thing):
    yield label
    if inspect.ismodule(thing):
        for name, member in vars(thing).items():
            if not name.startswith("_") and getattr(member, "__module__", None) == thing.__name__:
                yield from described(f"{label}.{name}", member)
    elif is_ours(thing) and callable(thing):
        yield from parameters(label, thing)
    if inspect.isclass(thing) and is_ours(thing):
        for base in filter(is_ours, thing.__mro__):
            for name in {*vars(base), *vars(base).get("__annotations__", ())}:
                if not name.startswith("_"):
                    yield f"{label}.{name}"
                    if inspect.isfunction(member := inspect.getattr_static(thing, name, None)):
                        yield from parameters(f"{label}.{name}", member)


def cli(*words):
    (script,) = entry_points(group="console_scripts", name="onnxpass")
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        script.load()([str(word) for word in words])
    return out.getvalue()


def keys(label, data, depth=2):
    if isinstance(data, list) and data:
        yield from keys(label, data[0], depth)
    elif isinstance(data, dict) and depth:
        for key, value in data.items():
            yield f"{label}.{key}"
            yield from keys(f"{label}.{key}", value, depth - 1)


def facts():
    for module in onnxpass, onnxpass.testing:
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for name, member in inspect.getmembers(onnxpass_passes, inspect.isclass):
        yield f"onnxpass_passes.{name}"
        yield from parameters(f"onnxpass_passes.{name}", member)
    passes = json.loads(cli("passes", "--json"))["passes"]
    for entry in passes:
        yield from (f"pass {entry['name']} has {option['name']}" for option in entry["options"])
    for command in {*COMMANDS, *(entry["name"].replace("_", "-") for entry in passes)}:
        for flag in re.findall(
            r"(?<![\w`-])--?[a-z][\w-]*", cli(command, "--help").split("\n\n")[0]
        ):
            yield f"command {command} has {flag}"
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.onnxtxt"), Path(folder, "out.onnx")
        source.write_text(MODEL)
        for words in (
            ("optimize", source, "-o", target),
            ("info", source),
            ("check", source),
            ("diff", source, target),
            ("bench", source, "--seconds", 0.1),
        ):
            yield from keys(f"JSON of {words[0]}", json.loads(cli(*words, "--json")))


if __name__ == "__main__":
    print(*sorted(set(facts())), sep="\n")
