"""Finding all that is wrong with a model."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator

import onnx

from onnxpass.errors import FileError, InvalidModelError
from onnxpass.inspection.faults.fault import EXPORT_AGAIN, Fault
from onnxpass.inspection.faults.runtime import Prober
from onnxpass.inspection.faults.schemas import node_faults, stale_types
from onnxpass.inspection.faults.target import target_faults
from onnxpass.inspection.faults.wiring import patch_wiring
from onnxpass.inspection.loading import absent_tensor
from onnxpass.io.check import checker_fault
from onnxpass.io.lift import ReadTensor
from onnxpass.io.lower import lower
from onnxpass.ir.tensors import Tensor
from onnxpass.ir.types import DType
from onnxpass.memory import gc_paused
from onnxpass.model import Model, Source, lift_model, read_source
from onnxpass.pipeline.targets import Target
from onnxpass.runtime.backend import Runtime

__all__ = ["Fault", "check"]


def check(
    source: Source | Model,
    *,
    custom_ops: Iterable[str | os.PathLike[str]] = (),
    target: str | None = None,
) -> list[Fault]:
    """Every fault of a model, the errors first. It is not run, and its external data is not read.

    Args:
        source: A path, bytes, a ModelProto or a Model.
        custom_ops: Libraries of custom ops for onnxruntime.
        target: A runtime, such as "openvino", or a TOML profile. What it cannot take is a fault.

    Raises:
        UsageError: The file is not a model at all, or there is no such target.
    """
    if target is not None:
        Target.find(target)
    read: ReadTensor
    if isinstance(source, Model):
        lowered = lower(source)
        proto, read = lowered.proto, lowered.tensor
    else:
        proto, read = read_source(source)
    runtime = Runtime(threads=1, custom_ops=tuple(map(str, custom_ops)))
    with gc_paused():
        faults = patch_wiring(proto)
        weights = _WeightChecker(read)
        try:
            model = lift_model(proto, weights)
        except InvalidModelError as error:
            lifting = Fault("invalid", "the model", str(error), EXPORT_AGAIN)
            return [*faults, *weights.faults(), lifting]
        faults += weights.faults()
        weights.detach(model)
        faults += _model_faults(model, runtime, is_sound=not faults)
    if target is not None and all(fault.severity != "error" for fault in faults):
        faults += target_faults(model, target)
    return sorted(faults, key=lambda fault: fault.severity)


def _model_faults(model: Model, runtime: Runtime, *, is_sound: bool) -> list[Fault]:
    faulty, prober = node_faults(model), Prober(model, runtime)
    faults = [*prober.version_faults(), *faulty.values(), *stale_types(model, faulty)]
    faults += prober.node_faults(faulty)
    if not is_sound or any(fault.severity == "error" for fault in faults):
        return faults
    # These two name one fault only, so they come last, as a net for what the others miss.
    breach = checker_fault(lower(model).proto)
    refusal = prober.load_fault()
    if breach:
        faults.append(Fault("invalid", "the model", breach, EXPORT_AGAIN, "warning"))
    return [*faults, refusal] if refusal else faults


class _WeightChecker:
    """Reads tensors for lifting, and notes those whose data is missing or damaged."""

    def __init__(self, read: ReadTensor) -> None:
        self._read = read
        self._errors: dict[str, list[tuple[str, FileError]]] = {}
        self._absent: set[Tensor] = set()

    def __call__(self, proto: onnx.TensorProto) -> Tensor:
        try:
            tensor = self._read(proto)
            if tensor.extent is None and tensor.dtype is not DType.STRING:
                deque(tensor.chunks(), maxlen=0)
            return tensor
        except FileError as error:
            files = [entry.value for entry in proto.external_data if entry.key == "location"]
            self._errors.setdefault(files[0] if files else proto.name, []).append(
                (proto.name, error)
            )
            tensor = absent_tensor(proto, error)
            self._absent.add(tensor)
            return tensor

    def faults(self) -> Iterator[Fault]:
        """One fault for each file, however many tensors lie in it."""
        fix = "Copy or download the model again, with its weights file whole and beside it."
        for (name, error), *others in self._errors.values():
            more = f" (and {len(others)} more tensors)" if others else ""
            yield Fault("weights", f"tensor {name!r}", f"{error}{more}", fix)

    def detach(self, model: Model) -> None:
        """Put inputs in the place of absent tensors, so that inference does not ask for data."""
        for root in model.roots if self._absent else ():
            for value in [value for scope in root.scopes() for value in scope.values()]:
                if (tensor := value.constant) in self._absent and tensor:
                    value.replace_uses(root.add_input(value.name, tensor.type))
                    value.declared = None
                    if value.producer:
                        value.graph.remove_node(value.producer)
                    else:
                        value.graph.remove_constant(value)
