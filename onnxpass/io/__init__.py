"""From ONNX files and protos to the IR, and back."""
