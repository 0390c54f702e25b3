"""Which other runtimes are installed. None is imported here, since they run in the worker."""

import importlib.util

import pytest


def needs(backend):
    """A mark that skips a test unless this backend's runtime is installed."""
    is_missing = importlib.util.find_spec("cv2" if backend == "opencv" else backend) is None
    return pytest.mark.skipif(is_missing, reason=f"{backend} is not installed")


BACKENDS = [pytest.param(name, marks=needs(name)) for name in ("openvino", "opencv", "tract")]
