"""Run one setting of onnxruntime's own quantizers: quantizers.py SETTING IN OUT SAMPLES."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx


def dynamic(source, target, _, **settings):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(source, target, per_channel=True, weight_type=QuantType.QInt8, **settings)


def static(source, target, samples, **settings):
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        feeds = (dict(np.load(path)) for path in sorted(samples.glob("*.npz")))

        def get_next(self):
            return next(self.feeds, None)

    model = onnx.load(source)
    if next(entry.version for entry in model.opset_import if not entry.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)  # For a scale by channel.
    onnx.save(model, target)
    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}
    quantize_static(target, target, Reader(), per_channel=True, **types, **settings)


def blocks(source, target, bits):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    settings = {"bits": bits, "block_size": 128, "is_symmetric": True, "accuracy_level": 4}
    quantizer = MatMulNBitsQuantizer(onnx.load(source), **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


SETTINGS = {
    "dynamic": dynamic,
    "static": static,
    # Without VNNI, 8-bit weights saturate, so onnxruntime's manual advises these.
    "dynamic-7bit": partial(dynamic, reduce_range=True),
    "static-7bit": partial(static, reduce_range=True),
    "static-products": partial(static, op_types_to_quantize=["Conv", "MatMul", "Gemm"]),
    "nbits-8": lambda source, target, _: blocks(source, target, 8),
    "nbits-4": lambda source, target, _: blocks(source, target, 4),
}


def with_initializers(source, target):
    """The quantizers overlook weights in Constant nodes, which Paddle's exporter writes."""
    model = onnx.load(source)
    for node in [node for node in model.graph.node if node.op_type == "Constant"]:
        if node.attribute[0].name == "value":
            node.attribute[0].t.name = node.output[0]
            model.graph.initializer.append(node.attribute[0].t)
            model.graph.node.remove(node)
    onnx.save(model, target)


if __name__ == "__main__":
    source, target, samples = map(Path, sys.argv[2:])
    prepared = target.with_name("prepared.onnx")
    try:
        with_initializers(source, prepared)
        SETTINGS[sys.argv[1]](prepared, target, samples)
    finally:
        prepared.unlink(missing_ok=True)
