"""Adapters for the domain ai.onnx.ml: label encoders and tree ensembles."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from onnxpass import Builder, DType, Node, Tensor, Value
from onnxpass_passes.legalize.building import cast, fits_float_attribute
from onnxpass_passes.legalize.opsets.restating import Adapter, NoEqualError, OldNode

DOMAIN = "ai.onnx.ml"

# TreeEnsemble numbers what the older ops name.
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_LABEL_KINDS = {DType.STRING: "string", DType.INT64: "int64", DType.FLOAT32: "float"}


def _label_encoder_up(b: Builder, old: OldNode) -> Node:
    # Opset 1 maps between text and its position, in whichever direction the input needs.
    labels = old.get("classes_strings", ())
    if len(set(labels)) < len(labels) or not old.x.dtype:
        raise NoEqualError("a label is listed twice, or the type of its input is not known")
    numbers = tuple(range(len(labels)))
    if old.x.dtype is DType.STRING:
        table = {"keys_strings": labels, "values_int64s": numbers, "default_string": None}
    else:
        table = {"keys_int64s": numbers, "values_strings": labels, "default_int64": None}
    return old.restated(b, op_type="LabelEncoder", classes_strings=None, **table)


def _label_encoder_down(b: Builder, old: OldNode) -> Node:
    settings: dict[str, Any] = {}
    for name, item in old.node.attributes.items():
        if not isinstance(item, Tensor):
            settings[name] = item
        elif (kind := _LABEL_KINDS.get(item.dtype)) is None:
            raise NoEqualError(f"the op takes no {item.dtype} there")
        elif name == "default_tensor":
            settings[f"default_{kind}"] = item.array.item()
        else:
            settings[name.replace("tensor", f"{kind}s")] = tuple(item.array.tolist())
    if b.graph.opsets[DOMAIN] < 2:
        text = settings.pop("keys_strings", None) or settings.pop("values_strings", ())
        numbers = settings.pop("values_int64s", None) or settings.pop("keys_int64s", ())
        if not text or sorted(numbers) != list(range(len(text))) or len(set(text)) < len(text):
            raise NoEqualError("the op maps only between text and its position there")
        settings["classes_strings"] = tuple(
            label for _, label in sorted(zip(numbers, text, strict=True))
        )
        settings.pop("default_float", None)
    return b.node("LabelEncoder", old.x, domain=DOMAIN, **settings)


def _trees_down(b: Builder, old: OldNode) -> Node:
    changes: dict[str, Any] = {}
    for name, item in old.node.attributes.items():
        if name.endswith("_as_tensor"):
            changes |= {name: None, name.removesuffix("_as_tensor"): _floats(name, item.array)}
    return old.restated(b, **changes)


def _floats(name: str, array: Any) -> tuple[float, ...]:
    if not fits_float_attribute(array):
        raise NoEqualError(f"an attribute would round its {name}")
    return tuple(array.tolist())


def _numbers(old: OldNode, name: str) -> Any:
    tensor = old.get(f"{name}_as_tensor")
    return np.float32(old.get(name, ())) if tensor is None else tensor.array


def _regressor_up(b: Builder, old: OldNode) -> list[Value]:
    """TreeEnsemble lists branches and leaves apart, has one target to a leaf, and no base."""
    dtype, base = old.x.dtype, _numbers(old, "base_values")
    splits, weights = _numbers(old, "nodes_values"), _numbers(old, "target_weights")
    if dtype not in (DType.FLOAT32, DType.FLOAT64) or splits.dtype.itemsize * 8 > dtype.bits:
        raise NoEqualError("TreeEnsemble compares in the float type of its input")
    keys = list(zip(old.get("nodes_treeids"), old.get("nodes_nodeids"), strict=True))
    votes = list(zip(old.get("target_treeids"), old.get("target_nodeids"), strict=True))
    modes = old.get("nodes_modes")
    branches = [index for index, mode in enumerate(modes) if mode != "LEAF"]
    is_transformed = old.get("post_transform") != "NONE"
    one_vote_each = sorted(votes) == sorted(set(keys) - {keys[index] for index in branches})
    if not one_vote_each or (is_transformed and base.any()):
        raise NoEqualError("TreeEnsemble has one target to a leaf, and no base values")
    leaves = {key: place for place, key in enumerate(votes)}
    places = leaves | {keys[index]: place for place, index in enumerate(branches)}
    roots: dict[int, int] = {}
    for index, (tree, _) in enumerate(keys):
        roots.setdefault(tree, index)
    # A tree that is only a leaf needs a branch, both of whose sides lead to that leaf.
    stumps = [index for index in roots.values() if modes[index] == "LEAF"]
    rows = [*branches, *stumps]
    settings: dict[str, Any] = {}
    for side in "true", "false":
        children = [(keys[i][0], old.get(f"nodes_{side}nodeids")[i]) for i in branches]
        children += (keys[index] for index in stumps)
        settings[f"nodes_{side}nodeids"] = [places[child] for child in children]
        settings[f"nodes_{side}leafs"] = [int(child in leaves) for child in children]
    if missing := old.get("nodes_missing_value_tracks_true"):
        settings["nodes_missing_value_tracks_true"] = [missing[index] for index in rows]
    row_of = {index: row for row, index in enumerate(rows)}
    scores = b.node(
        "TreeEnsemble",
        old.x,
        domain=DOMAIN,
        n_targets=old.get("n_targets"),
        aggregate_function=_AGGREGATES.index(old.get("aggregate_function")),
        post_transform=_TRANSFORMS.index(old.get("post_transform")),
        tree_roots=[row_of[index] for index in roots.values()],
        nodes_featureids=[old.get("nodes_featureids")[index] for index in rows],
        nodes_modes=np.array([_MODES.index(modes[i]) for i in branches] + [0] * len(stumps), "B"),
        nodes_splits=splits[rows].astype(dtype.numpy),
        leaf_targetids=old.get("target_ids"),
        leaf_weights=weights.astype(dtype.numpy),
        **settings,
    ).output
    if base.any():
        scores = b.Add(scores, base.astype(dtype.numpy))
    return [cast(b, scores, DType.FLOAT32)]


def _ensemble_down(b: Builder, old: OldNode) -> Node:
    """The regressor lists each tree by itself, with its leaves among the nodes."""
    modes = old.get("nodes_modes").array.tolist()
    if old.x.dtype is not DType.FLOAT32 or max(modes) >= len(_MODES):
        raise NoEqualError("the regressor gives only float32, and has no BRANCH_MEMBER")
    splits, weights = old.get("nodes_splits").array, old.get("leaf_weights").array
    missing = old.get("nodes_missing_value_tracks_true", (0,) * len(modes))
    columns: defaultdict[str, list[Any]] = defaultdict(list)

    def add(prefix: str, **row: Any) -> None:
        for name, item in row.items():
            columns[f"{prefix}_{name}"].append(item)

    for tree, root in enumerate(old.get("tree_roots")):
        numbers = {(root, False): 0}
        order = list(numbers)
        for index, is_leaf in order:
            number, children = numbers[index, is_leaf], [0, 0]
            if is_leaf:
                target, weight = old.get("leaf_targetids")[index], weights[index]
                add("target", treeids=tree, nodeids=number, ids=target, weights=weight)
            for place, side in enumerate(() if is_leaf else ("true", "false")):
                is_end = bool(old.get(f"nodes_{side}leafs")[index])
                child = old.get(f"nodes_{side}nodeids")[index], is_end
                if child not in numbers:
                    numbers[child] = len(order)
                    order.append(child)
                children[place] = numbers[child]
            add(
                "nodes",
                treeids=tree,
                nodeids=number,
                truenodeids=children[0],
                falsenodeids=children[1],
                modes="LEAF" if is_leaf else _MODES[modes[index]],
                featureids=0 if is_leaf else old.get("nodes_featureids")[index],
                values=0.0 if is_leaf else splits[index],
                missing_value_tracks_true=0 if is_leaf else missing[index],
            )
    settings: dict[str, Any] = {
        "n_targets": old.get("n_targets"),
        "aggregate_function": _AGGREGATES[old.get("aggregate_function")],
        "post_transform": _TRANSFORMS[old.get("post_transform")],
    }
    return b.node("TreeEnsembleRegressor", old.x, domain=DOMAIN, **(settings | columns))


UPWARD: list[tuple[int, tuple[str, ...], Adapter]] = [
    (2, ("LabelEncoder",), _label_encoder_up),
    (5, ("TreeEnsembleRegressor",), _regressor_up),
]
DOWNWARD: list[tuple[int, tuple[str, ...], Adapter]] = [
    (5, ("TreeEnsemble",), _ensemble_down),
    (4, ("LabelEncoder",), _label_encoder_down),
    (3, ("TreeEnsembleClassifier", "TreeEnsembleRegressor"), _trees_down),
    (2, ("LabelEncoder",), _label_encoder_down),
]
