"""Print docs/passes.md from the passes' own declarations."""

import inspect

import onnxpass
from onnxpass.cli.commands.passes import JOBS, job_of
from onnxpass.pipeline.options import describe, options_of

HEAD = """# Pass reference

`make docs` writes this page from the passes themselves. Each name works in pipeline text, as a
subcommand with hyphens, and as a class of `onnxpass_passes` in CamelCase."""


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
    for job in JOBS.values():
        yield f"## {job}"
        for cls in onnxpass.registry().values():
            if job_of(cls) == job:
                yield from section(cls)


if __name__ == "__main__":
    print(*page(), sep="\n\n")
