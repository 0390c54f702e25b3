"""Converting a model to another version of the standard opset."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from onnxpass import (
    Builder,
    Context,
    Model,
    Node,
    Pass,
    PassError,
    UsageError,
    Value,
    oldest_ir_version,
    remove_if_unused,
)
from onnxpass_passes.legalize.adapters import own_recipe
from onnxpass_passes.legalize.converter import (
    FROM_CALLER,
    ConversionError,
    NodeConverter,
    Recipe,
    load_fault,
)


@dataclass(frozen=True)
class ConvertOpset(Pass):
    """Convert the model, with its bodies and functions, to another opset.

    The IR version is raised if the opset needs it. A node that has no equal at that opset, or
    that onnxruntime could no longer run, is named and nothing is changed.
    """

    version: int
    """The version of the standard domain to convert to, higher or lower."""

    def run(self, model: Model, context: Context) -> None:
        if model.opset == self.version:
            return
        _check_runnable(self.version)
        _convert(model, self.version)


def _check_runnable(version: int) -> None:
    newest = onnx.defs.onnx_opset_version()
    if not 1 <= version <= newest:
        raise UsageError(f"there is no opset {version}; onnx knows 1 to {newest}")
    if not _is_runnable(version):
        usable = next(filter(_is_runnable, range(version, 0, -1)))
        raise PassError(f"this onnxruntime cannot run opset {version}; choose {usable} or lower")


def _is_runnable(version: int) -> bool:
    probe = Model(version)
    b = Builder(probe)
    b.output(b.Identity(b.input("x", "float32", [1])))
    return load_fault(probe) is None


def _convert(model: Model, version: int) -> None:
    converter = NodeConverter(version, _convert)
    # Recipes are chosen by inferred types, which hold only while all nodes are of one opset.
    recipes = {}
    for node in model.walk():
        if not node.domain and not model.callee(node):
            with _naming(node, version):
                recipes[node] = _recipe(node, version, converter)
    model.opsets = {**model.opsets, "": version}
    model.ir_version = max(model.ir_version, oldest_ir_version(version))
    for function in model.functions.values():
        if "" in function.graph.opsets:
            function.graph.own_opsets = {**function.graph.opsets, "": version}
    for node, recipe in recipes.items():
        if recipe is not None and node.alive:
            with _naming(node, version):
                _replace(node, recipe)


def _recipe(node: Node, version: int, converter: NodeConverter) -> Recipe | None:
    recipe = own_recipe(node, version)
    if recipe and node.has_references:
        raise ConversionError(FROM_CALLER)
    return recipe or converter.recipe(node)


@contextlib.contextmanager
def _naming(node: Node, version: int) -> Iterator[None]:
    try:
        yield
    except (ConversionError, UsageError) as error:
        root = node.graph.root
        place = "" if root is root.module.graph else f" in the function {root.name!r}"
        raise PassError(f"cannot convert {node}{place} to opset {version}: {error}") from error


def _replace(node: Node, recipe: Recipe) -> None:
    operands = node.operands
    heir, results = recipe(Builder(node.graph), node)
    for old, new in zip(node.results, results, strict=True):
        _inherit(new, old)
        new.declared = old.declared
        old.replace_uses(new)
    _inherit(heir, node)
    node.graph.remove_node(node)
    remove_if_unused(value for value in operands if value.constant)


def _inherit(new: Node | Value, old: Node | Value) -> None:
    new.name, new.doc_string, new.metadata = old.name, old.doc_string, old.metadata
