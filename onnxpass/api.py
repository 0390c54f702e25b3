"""The public API. `onnxpass` reads these imports, and makes each one on its name's first use."""

from __future__ import annotations

from onnxpass import dims, ops
from onnxpass.analysis.facts import Facts, InferenceRule, NotKnown, Site, infers
from onnxpass.analysis.inference import Inference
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
from onnxpass.inspection.difference.structure import Change, ChangeKind
from onnxpass.inspection.difference.values import ValueComparison
from onnxpass.inspection.faults import Fault, check
from onnxpass.inspection.faults.fault import FaultKind
from onnxpass.inspection.flops import Flops
from onnxpass.inspection.overview import Info, InterfaceEntry, Weights, info
from onnxpass.io.external import DataFile
from onnxpass.io.files import input_file, output_file
from onnxpass.ir.builder import Builder
from onnxpass.ir.graph import Graph, Node, Output, Use, Value, remove_if_unused
from onnxpass.ir.journal import Journal
from onnxpass.ir.module import Checkpoint, Function
from onnxpass.ir.schemas import Signature
from onnxpass.ir.tensors import Array, Tensor
from onnxpass.ir.topology import Topology
from onnxpass.ir.types import DType, OtherType, Shape, TensorType, Type, types_conflict
from onnxpass.keras_import import from_keras
from onnxpass.model import Model, Source, load, oldest_ir_version, save
from onnxpass.pipeline.context import Context, Pipeline
from onnxpass.pipeline.manager import run
from onnxpass.pipeline.passes import Edit, Pass, Repeat, RulePass
from onnxpass.pipeline.registry import Registry, registry
from onnxpass.pipeline.result import Hooks, Result, Step, Summary
from onnxpass.pipeline.stages import Mismatch
from onnxpass.pipeline.targets import Target
from onnxpass.pipeline.text import parse_pipeline
from onnxpass.report.listing import to_text
from onnxpass.report.page import Report
from onnxpass.report.viewer import Viewer, view
from onnxpass.rewrite.driver import Rewrite
from onnxpass.rewrite.matcher import Match, Matcher
from onnxpass.rewrite.patterns import Pattern, constants, op, optional, variables
from onnxpass.rewrite.rules import Replacement, Rule, rule
from onnxpass.runtime.backend import (
    Backend,
    CrashError,
    Level,
    LoadError,
    MissingRuntimeError,
    Outputs,
    Runtime,
    Session,
    UnsupportedError,
)
from onnxpass.runtime.budget import ErrorBudget, Metric, error_metric
from onnxpass.runtime.compare import Comparison, Tolerance
from onnxpass.runtime.contracts import Case, Contract, Criterion, Trial, Verdict
from onnxpass.runtime.feeds import Feeds, FeedSource, ValueInfo, misfit
from onnxpass.runtime.latency import (
    Benchmark,
    SpeedUp,
    Workload,
    bench,
    time_sessions,
    timing_feeds,
)
from onnxpass.runtime.latency.results import Timing
from onnxpass.runtime.latency.workloads import Shapes
from onnxpass.runtime.runner import Clock, Runner
from onnxpass.runtime.verify import Verifier
from onnxpass.runtime.worker import backend_version
from onnxpass.shortcuts import optimize

# The comments are the headings of docs/api.md.
__all__ = [  # noqa: RUF022
    # Loading and saving
    "load",
    "save",
    "Model",
    "Source",
    "from_keras",
    # Running passes
    "optimize",
    "run",
    "Pipeline",
    "parse_pipeline",
    "Repeat",
    "registry",
    "Registry",
    "Feeds",
    "FeedSource",
    "Tolerance",
    "ErrorBudget",
    "error_metric",
    # Results
    "Result",
    "Summary",
    "Step",
    "Verdict",
    "Hooks",
    "Rewrite",
    "Report",
    # Inspecting
    "info",
    "Info",
    "to_text",
    "view",
    "Viewer",
    "check",
    "Fault",
    "diff",
    "Diff",
    "Change",
    # Latency
    "bench",
    "Benchmark",
    "Workload",
    "Timing",
    "SpeedUp",
    # Errors
    "OnnxpassError",
    "UsageError",
    "FileError",
    "MissingRuntimeError",
    "InvalidModelError",
    "PassError",
    "RunError",
    "LoadError",
    "UnsupportedError",
    "CrashError",
    "VerificationError",
    "OnnxpassWarning",
    # Writing a pass
    "Pass",
    "RulePass",
    "Edit",
    "Context",
    "did_you_mean",
    "input_file",
    "output_file",
    # Rewrite rules
    "rule",
    "Rule",
    "Replacement",
    "Pattern",
    "op",
    "variables",
    "constants",
    "optional",
    # The graph
    "Graph",
    "Node",
    "Value",
    "Use",
    "Output",
    "Function",
    "Checkpoint",
    "Builder",
    "remove_if_unused",
    "excerpt",
    "oldest_ir_version",
    # Tensors and types
    "Tensor",
    "Array",
    "DType",
    "Type",
    "TensorType",
    "OtherType",
    "types_conflict",
    # Symbolic shapes
    "Shape",
    "Dim",
    "dims",
    "reshape_outcome",
    "slice_extent",
    # The table of ops, and inference for your own
    "ops",
    "infers",
    "Site",
    "Facts",
    "NotKnown",
    # Verifying an edit
    "Contract",
    "Trial",
    "Case",
    "Criterion",
    "Verifier",
    "Outputs",
    "ValueInfo",
    "misfit",
    # Runtimes and targets
    "Runner",
    "Runtime",
    "time_sessions",
    "timing_feeds",
    "Target",
    "Backend",
    "Session",
    "backend_version",
    # Further types in signatures
    "ChangeKind",
    "Clock",
    "Comparison",
    "DataFile",
    "FaultKind",
    "Flops",
    "Inference",
    "InferenceRule",
    "InterfaceEntry",
    "Journal",
    "Level",
    "Match",
    "Matcher",
    "Metric",
    "Mismatch",
    "Shapes",
    "Signature",
    "Topology",
    "ValueComparison",
    "Weights",
]
