"""Show the graph as ONNX text, with inferred types and without large weights."""

from __future__ import annotations

import argparse

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.inspection.loading import open_model
from onnxpass.report.listing import node_json, select_nodes, to_text


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("model", metavar="IN", help="the model to read")
    parser.add_argument(
        "--op", action="append", default=[], help="only nodes of this op type; may be repeated"
    )
    parser.add_argument(
        "--name",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only nodes or results so named, such as '*layer.0*'; may be repeated",
    )
    parser.add_argument("--around", metavar="TENSOR", help="only the nodes near this tensor")
    parser.add_argument("--depth", type=int, default=2, help="how near, in nodes (default: 2)")
    add_json_flag(parser)


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    model = open_model(args.model)
    if args.json:
        nodes = select_nodes(model, args.op, args.name, args.around, args.depth)
        emit(args, {"nodes": [node_json(node) for node in nodes]})
    else:
        print(to_text(model, ops=args.op, names=args.name, around=args.around, depth=args.depth))
    return 0
