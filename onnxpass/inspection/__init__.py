"""The analyses behind `info`, `check` and `diff`. `onnxpass.report` renders their results."""
