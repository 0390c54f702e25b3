"""Making and comparing ModelProtos without going through the IR."""

import onnx

from onnxpass import oldest_ir_version


def parse(text, opset=18):
    """A proto from ONNX text, whose header may be left out."""
    if not text.lstrip().startswith("<"):
        ir_version = max(oldest_ir_version(opset), 4)
        text = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]>\n{text}'
    return onnx.parser.parse_model(text)


def normalized(proto):
    """The bytes of `proto`, whatever the order of its value_info and the fields set to nothing."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    _normalize(copy)
    return copy.SerializeToString()


def _normalize(message):
    for field, value in message.ListFields():
        if field.name in ("value_info", "initializer"):
            value.sort(key=lambda item: item.name)
        if field.type == field.TYPE_MESSAGE:
            for item in value if field.is_repeated else [value]:
                _normalize(item)
        elif not field.is_repeated and not value and not field.containing_oneof:
            message.ClearField(field.name)
