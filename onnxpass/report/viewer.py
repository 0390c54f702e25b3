"""Showing a model in Netron."""

from __future__ import annotations

import re
import tempfile
import webbrowser
from pathlib import Path

from onnxpass.errors import UsageError, one_line
from onnxpass.inspection.loading import open_model
from onnxpass.io.lower import MAX_PROTO_BYTES, lower
from onnxpass.model import Model, Source

_LOOPBACK = "127.0.0.1"


class Viewer:
    """A running Netron server. It ends with `close`, a `with` block or the program."""

    def __init__(self, address: tuple[str, int], folder: tempfile.TemporaryDirectory[str]) -> None:
        self.url = "http://{}:{}".format(*address)
        self._address, self._folder = address, folder

    def close(self) -> None:
        """Stop serving."""
        import netron

        netron.stop(self._address)
        self._folder.cleanup()

    def __enter__(self) -> Viewer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _repr_html_(self) -> str:
        return f'<iframe src="{self.url}" width="100%" height="700"></iframe>'


def view(source: Source | Model, *, port: int = 0, browse: bool = True) -> Viewer:
    """Serve a model to Netron, on this machine alone. This needs the `view` extra.

    Args:
        source: A path, bytes, a ModelProto or a Model.
        port: The port to serve on, or 0 for any free one.
        browse: Whether to open it in a browser.

    Raises:
        UsageError: Netron is missing, the model cannot be read, or the port is taken.
    """
    try:
        import netron
    except ImportError:
        raise UsageError("view needs Netron: pip install 'onnxpass[view]'") from None
    if not 0 <= port < 1 << 16:
        raise UsageError(f"there is no port {port}")
    # Netron serves the whole folder of its file, and puts the file's name into HTML as it is.
    folder = tempfile.TemporaryDirectory(prefix="onnxpass-")
    stem = re.sub(r"[^\w.-]", "_", Path(source).stem) if isinstance(source, str | Path) else "model"
    path = Path(folder.name, f"{stem}.onnx")
    path.write_bytes(_serialized(source))
    try:
        viewer = Viewer(netron.serve(str(path), address=(_LOOPBACK, port)), folder)
    except OSError as error:
        folder.cleanup()
        raise UsageError(f"cannot serve on port {port}: {one_line(error)}") from error
    if browse:
        webbrowser.open(viewer.url)
    return viewer


def _serialized(source: Source | Model) -> bytes:
    """The model without its external weights."""
    model = open_model(source)
    lowered = lower(model)
    is_light = not model.data_files and lowered.nbytes <= MAX_PROTO_BYTES
    return (lowered.fill() if is_light else lowered.proto).SerializeToString()
