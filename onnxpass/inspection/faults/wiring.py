"""Faults at which lifting would stop. Each is patched, so that the later checks can go on."""

from __future__ import annotations

import itertools
from collections import ChainMap, Counter
from collections.abc import Iterator
from typing import Any

import networkx as nx
import onnx

from onnxpass.errors import did_you_mean
from onnxpass.inspection.faults.fault import EXPORT_AGAIN, Fault, FaultKind

# Finding near names costs a pass over all names.
_MOST_HINTS = 10
_MOST_NODES_NAMED = 8
_REWRITE = "`onnxpass run IN -o OUT -p eliminate_dead_nodes --no-verify` writes it"

_Scope = onnx.GraphProto | onnx.FunctionProto


def patch_wiring(proto: onnx.ModelProto) -> list[Fault]:
    """Find dangling and duplicate names, cycles and disorder, and change `proto` so it lifts."""
    faults: list[Fault] = []
    roots: list[_Scope] = [proto.graph, *proto.functions]
    for root in roots:
        _Patcher(root, faults).visit(root, ChainMap())
    return faults


class _Patcher:
    def __init__(self, root: _Scope, faults: list[Fault]) -> None:
        self._root, self._faults = root, faults
        self._stand_ins = (f"<unknown {number}>" for number in itertools.count())

    def visit(self, scope: _Scope, outer: ChainMap[str, int]) -> list[tuple[str, Any]]:
        """Check one scope, and return its reads of outer names, each with the reading node."""
        nodes = list(scope.node)
        self._check_node_names(nodes)
        producers = self._define(scope, nodes)
        visible = outer.new_child(producers)
        captured: list[tuple[str, Any]] = []
        needs: list[tuple[int, int, str, Any]] = []
        for index, node in enumerate(nodes):
            reads: list[tuple[str, Any]] = [(name, node) for name in dict.fromkeys(node.input)]
            for body in _bodies(node):
                reads += self.visit(body, visible)
            for name, reader in reads:
                # Until this scope defines a name, it means the outer scope's value.
                if name in outer and producers.get(name, index) >= index:
                    captured.append((name, reader))
                elif name in producers:
                    needs.append((producers[name], index, name, reader))
                elif name:
                    self._dangling(_label(node), f"reads {name!r}", name, visible)
                    self._cut(reader, name)
        for name in dict.fromkeys(_names(scope.output)):
            if name not in visible:
                self._dangling(f"output {name!r}", "is a name", name, visible)
                self._cut(scope, name)
            elif name not in producers:
                captured.append((name, scope))
        self._check_order(nodes, needs)
        return captured

    def _define(self, scope: _Scope, nodes: list[onnx.NodeProto]) -> dict[str, int]:
        """The index of the node that gives each name of this scope, or -1 if no node does."""
        producers: dict[str, int] = {}
        lists: dict[str, Any] = {"input": scope.input}
        if isinstance(scope, onnx.GraphProto):
            sparse = (tensor.values for tensor in scope.sparse_initializer)
            lists["initializer"] = [*scope.initializer, *sparse]
        for kind, items in lists.items():
            seen: set[str] = set()
            for index, name in enumerate(_names(items)):
                if name in seen:
                    self._duplicate(f"{kind} {name!r}", f"is the second {kind} of that name")
                    _rename(items, index, next(self._stand_ins))
                seen.add(name)
            producers |= dict.fromkeys(seen, -1)
        for index, node in enumerate(nodes):
            for slot, name in enumerate(node.output):
                if name in producers:
                    first = producers[name]
                    owner = _label(nodes[first]) if first >= 0 else "an input or initializer"
                    self._duplicate(_label(node), f"writes {name!r}, which {owner} defines too")
                    node.name = node.name or name
                    node.output[slot] = next(self._stand_ins)
                elif name:
                    producers[name] = index
        return producers

    def _check_node_names(self, nodes: list[onnx.NodeProto]) -> None:
        counts = Counter(node.name for node in nodes if node.name)
        for node in nodes:
            if (count := counts.pop(node.name, 0)) > 1:
                problem = f"{count} nodes have this name, which onnxruntime refuses"
                self._add("duplicate_name", _label(node), problem, f"{_REWRITE} with unique names.")

    def _check_order(
        self, nodes: list[onnx.NodeProto], needs: list[tuple[int, int, str, Any]]
    ) -> None:
        backward = [need for need in needs if need[0] >= need[1]]
        if not backward:
            return
        graph: nx.DiGraph[int] = nx.DiGraph(need[:2] for need in needs)
        groups = list(nx.strongly_connected_components(graph))
        group_of = {index: number for number, group in enumerate(groups) for index in group}
        cycles: dict[int, int] = {}
        early = []
        for producer, user, name, reader in backward:
            if group_of[producer] == group_of[user]:
                cycles.setdefault(group_of[user], user)
                self._cut(reader, name)
            else:
                early.append((producer, user, name))
        for number, user in cycles.items():
            edges = nx.find_cycle(graph.subgraph(groups[number]), user)
            names = [_label(nodes[edge[0]]) for edge in edges]
            path = names[:_MOST_NODES_NAMED]
            if len(path) < len(names):
                path.append("...")
            problem = f"depends on its own result: {' -> '.join([*path, names[0]])}"
            self._add("cycle", names[0], problem, "Make one of these nodes read another tensor.")
        if early:
            producer, user, name = early[0]
            problem = f"reads {name!r} before {_label(nodes[producer])} computes it"
            if len(early) > 1:
                problem += f" (the first of {len(early)} such reads)"
            self._add("order", _label(nodes[user]), problem, f"{_REWRITE} in order.")

    def _cut(self, reader: onnx.NodeProto | _Scope, name: str) -> None:
        """Make a node, or a scope's outputs, read a new, untyped input in place of `name`."""
        stand_in = next(self._stand_ins)
        if isinstance(self._root, onnx.GraphProto):
            self._root.input.add(name=stand_in)
        else:
            self._root.input.append(stand_in)
        items = reader.input if isinstance(reader, onnx.NodeProto) else reader.output
        for index, other in enumerate(_names(items)):
            if other == name:
                _rename(items, index, stand_in)

    def _dangling(self, where: str, subject: str, name: str, known: ChainMap[str, int]) -> None:
        hint = did_you_mean(name, known) if len(self._faults) < _MOST_HINTS else ""
        fix = f"Name a tensor that exists, or add what is missing.{hint}"
        self._add("dangling_name", where, f"{subject}, which nothing defines", fix)

    def _duplicate(self, where: str, problem: str) -> None:
        self._add("duplicate_name", where, problem, f"Each needs its own name. {EXPORT_AGAIN}")

    def _add(self, kind: FaultKind, where: str, problem: str, fix: str) -> None:
        if isinstance(self._root, onnx.FunctionProto):
            where += f" in the function {self._root.name!r}"
        self._faults.append(Fault(kind, where, problem, fix))


def _bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


def _names(items: Any) -> list[str]:
    """A function lists names, where a graph lists things that have one."""
    return [item if isinstance(item, str) else item.name for item in items]


def _rename(items: Any, index: int, name: str) -> None:
    if isinstance(items[index], str):
        items[index] = name
    else:
        items[index].name = name
