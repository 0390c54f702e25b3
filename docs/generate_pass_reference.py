"""Print docs/passes.md from the passes' own declarations."""

import inspect
import itertools

import onnxpass
from onnxpass.pipeline.options import describe, options_of

HEAD = """# Pass reference

`make docs` writes this page from the passes themselves. Each name works in pipeline text, as a
subcommand with hyphens, and as a class of `onnxpass_passes` in CamelCase."""

FAMILIES = {
    "optimize": "The default pipeline",
    "cleanup": "Clean-up",
    "fuse": "Fusions into standard ops",
    "speed": "Speed in onnxruntime",
    "edit": "Edits",
    "interop": "Types, opsets and other libraries",
}


def family(cls):
    return list(FAMILIES).index(cls.__module__.split(".")[1])


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)


def option_row(option):
    default = list(option.default) if isinstance(option.default, tuple) else option.default
    spelled = "required" if option.required else f"`{default!r}`"
    return f"`{option.name}`", f"`{describe(option.hint)}`", spelled, option.doc


def section(cls):
    yield f"### {cls.pass_name}"
    yield inspect.getdoc(cls)
    if options := options_of(cls):
        yield table(["Option", "Type", "Default", "Meaning"], map(option_row, options))
    if rules := cls().rules if hasattr(cls, "rules") else ():
        rows = ([f"`{rule.name}`", " ".join((rule.__doc__ or "").split())] for rule in rules)
        yield table(["Rule", "What it does"], rows)


def page():
    yield HEAD
    passes = [c for c in onnxpass.registry().values() if c.__module__.startswith("onnxpass_passes")]
    for index, members in itertools.groupby(sorted(passes, key=family), family):
        yield f"## {list(FAMILIES.values())[index]}"
        for cls in members:
            yield from section(cls)


if __name__ == "__main__":
    print(*page(), sep="\n\n")
