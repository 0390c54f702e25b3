"""A plugin that is installed for a while, as both this process and the worker see it."""

import contextlib

import pytest

from onnxpass.runtime import backend, worker


@contextlib.contextmanager
def installed(folder, name, source, entry_points):
    (folder / f"{name}.py").write_text(source)
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(entry_points)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(worker, "_worker", None)
        backend.backends.cache_clear()
        yield
        worker.start().stop()
    backend.backends.cache_clear()
