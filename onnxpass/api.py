"""The public API. `onnxpass` hands these names out on first use, so that it imports quickly."""

from __future__ import annotations

from onnxpass import dims, ops
from onnxpass.analysis.facts import Facts, NotKnown, Site, infers
from onnxpass.analysis.layout import slice_extent
from onnxpass.analysis.reshaping import reshape_outcome
from onnxpass.dims import Dim
from onnxpass.errors import (
    FileError,
    InvalidModelError,
    OnnxpassError,
    OnnxpassWarning,
    PassError,
    RunError,
    UsageError,
    VerificationError,
    did_you_mean,
)
from onnxpass.excerpts import excerpt
from onnxpass.inspection.difference import Diff, diff
from onnxpass.inspection.faults import Fault, check
from onnxpass.inspection.overview import Info, info
from onnxpass.io.files import input_file, output_file
from onnxpass.ir.builder import Builder
from onnxpass.ir.graph import Graph, Node, Output, Use, Value, remove_if_unused
from onnxpass.ir.module import Checkpoint, Function
from onnxpass.ir.tensors import Array, Tensor
from onnxpass.ir.types import DType, OtherType, Shape, TensorType, Type, types_conflict
from onnxpass.keras_import import from_keras
from onnxpass.model import Model, load, oldest_ir_version, save
from onnxpass.pipeline.context import Context
from onnxpass.pipeline.manager import run
from onnxpass.pipeline.passes import Edit, Pass, Repeat, RulePass
from onnxpass.pipeline.registry import Registry, registry
from onnxpass.pipeline.result import Hooks, Result, Step
from onnxpass.pipeline.targets import Target
from onnxpass.pipeline.text import parse_pipeline
from onnxpass.report.listing import to_text
from onnxpass.report.page import Report
from onnxpass.report.viewer import view
from onnxpass.rewrite.driver import Rewrite
from onnxpass.rewrite.patterns import Pattern, constants, op, optional, variables
from onnxpass.rewrite.rules import Replacement, Rule, rule
from onnxpass.runtime.backend import (
    Backend,
    CrashError,
    LoadError,
    MissingRuntimeError,
    Session,
    UnsupportedError,
)
from onnxpass.runtime.budget import ErrorBudget, error_metric
from onnxpass.runtime.compare import Tolerance
from onnxpass.runtime.feeds import Feeds, ValueInfo, misfit
from onnxpass.runtime.latency import Benchmark, SpeedUp, bench, time_sessions, timing_feeds
from onnxpass.runtime.runner import Outputs, Runner, Runtime
from onnxpass.runtime.verify import Case, Contract, Criterion, Trial, Verdict, Verifier
from onnxpass.runtime.worker import backend_version
from onnxpass.shortcuts import optimize

__all__ = [
    "Array",
    "Backend",
    "Benchmark",
    "Builder",
    "Case",
    "Checkpoint",
    "Context",
    "Contract",
    "CrashError",
    "Criterion",
    "DType",
    "Diff",
    "Dim",
    "Edit",
    "ErrorBudget",
    "Facts",
    "Fault",
    "Feeds",
    "FileError",
    "Function",
    "Graph",
    "Hooks",
    "Info",
    "InvalidModelError",
    "LoadError",
    "MissingRuntimeError",
    "Model",
    "Node",
    "NotKnown",
    "OnnxpassError",
    "OnnxpassWarning",
    "OtherType",
    "Output",
    "Outputs",
    "Pass",
    "PassError",
    "Pattern",
    "Registry",
    "Repeat",
    "Replacement",
    "Report",
    "Result",
    "Rewrite",
    "Rule",
    "RulePass",
    "RunError",
    "Runner",
    "Runtime",
    "Session",
    "Shape",
    "Site",
    "SpeedUp",
    "Step",
    "Target",
    "Tensor",
    "TensorType",
    "Tolerance",
    "Trial",
    "Type",
    "UnsupportedError",
    "UsageError",
    "Use",
    "Value",
    "ValueInfo",
    "Verdict",
    "VerificationError",
    "Verifier",
    "backend_version",
    "bench",
    "check",
    "constants",
    "did_you_mean",
    "diff",
    "dims",
    "error_metric",
    "excerpt",
    "from_keras",
    "infers",
    "info",
    "input_file",
    "load",
    "misfit",
    "oldest_ir_version",
    "op",
    "ops",
    "optimize",
    "optional",
    "output_file",
    "parse_pipeline",
    "registry",
    "remove_if_unused",
    "reshape_outcome",
    "rule",
    "run",
    "save",
    "slice_extent",
    "time_sessions",
    "timing_feeds",
    "to_text",
    "types_conflict",
    "variables",
    "view",
]
