"""Run another optimizer at its defaults: peers.py NAME IN OUT."""

import sys

import onnx


def onnxoptimizer(source):
    import onnxoptimizer

    return onnxoptimizer.optimize(onnx.load(source))


def onnxsim(source):
    import onnxsim

    return onnxsim.simplify(source)[0]


def onnxslim(source):
    import onnxslim

    return onnxslim.slim(source)


def onnxscript(source):
    import onnxscript.optimizer

    return onnxscript.optimizer.optimize(onnx.load(source))


def onnxscript_ort(source):
    from onnxscript import ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    return ir.to_proto(optimize_for_ort(ir.load(source))[0])


def ort_transformers(source):
    from onnxruntime.transformers.optimizer import optimize_model

    return optimize_model(source, model_type="bert").model


GENERAL = {peer.__name__: peer for peer in (onnxoptimizer, onnxsim, onnxslim, onnxscript)}
FOR_ONNXRUNTIME = {peer.__name__: peer for peer in (onnxscript_ort, ort_transformers)}

if __name__ == "__main__":
    name, source, target = sys.argv[1:]
    model = (GENERAL | FOR_ONNXRUNTIME)[name](source)
    is_huge = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > 2e9
    onnx.save(model, target, save_as_external_data=is_huge)
