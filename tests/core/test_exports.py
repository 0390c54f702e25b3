"""A program can name every type that the public API hands it or asks of it."""

import importlib
import inspect
import pkgutil
import re
import runpy
import typing

import onnxpass
import onnxpass.api
import onnxpass.testing
from documents import ROOT


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "onnxpass"


def public_things():
    """Each public function and class, with the name that it goes by."""
    modules = [onnxpass, onnxpass.testing]
    for module in modules:
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.ismodule(thing):
                modules.append(thing)
            else:
                yield name, thing


def annotations(label, thing):
    """The text of each annotation in a function's signature, or in a class's public members."""
    if inspect.isfunction(thing := inspect.unwrap(thing)):
        yield from ((label, str(text)) for text in thing.__annotations__.values())
    elif inspect.isclass(thing):
        for base in filter(is_ours, thing.__mro__):
            fields = inspect.get_annotations(base).items()
            yield from ((f"{label}.{name}", str(text)) for name, text in fields if name[0] != "_")
            for name, member in vars(base).items():
                if name[0] != "_" or name == "__call__":
                    for wrapped in "fget", "func", "__func__":
                        member = getattr(member, wrapped, member)
                    if inspect.isfunction(member):
                        yield from annotations(f"{label}.{name}", member)


def our_type_names():
    """The names of all the classes and type aliases that onnxpass defines."""
    for found in pkgutil.walk_packages(onnxpass.__path__, "onnxpass."):
        if not found.name.endswith("__main__") and ".backends." not in found.name:
            source = inspect.getsource(importlib.import_module(found.name))
            for pair in re.findall(
                r"^class (\w+)|^(\w+)(?:: TypeAlias =| = Literal\[)", source, re.M
            ):
                yield "".join(pair)


# These say how a field is journalled. Reading one gives a dict or a proto.
DESCRIPTORS = {"DictField", "ProtoField"}


def test_every_type_in_a_public_signature_is_exported():
    public = list(public_things())
    hidden = (
        set(our_type_names()) - {name for name, _ in public} - DESCRIPTORS - set(typing.__all__)
    )
    missing = {
        word: label
        for name, thing in public
        if is_ours(thing)
        for label, text in annotations(name, thing)
        for word in re.findall(r"(?<![\w.])\w+", text)
        if word in hidden
    }
    assert not missing, "\n".join(f"{word}, in {label}" for word, label in sorted(missing.items()))


def test_each_name_is_the_one_that_the_api_imports():
    assert len(set(onnxpass.__all__)) == len(onnxpass.__all__)
    for name in onnxpass.__all__:
        assert getattr(onnxpass, name) is getattr(onnxpass.api, name)


def test_the_api_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "docs/generate_api_reference.py"), run_name="__main__")
    page = capsys.readouterr().out
    assert page == (ROOT / "docs/api.md").read_text(encoding="utf-8"), "run `make docs`"
    assert set(re.findall(r"^### (\w+)$", page, re.M)) == set(onnxpass.__all__)
