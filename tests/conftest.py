import os

import pytest
from hypothesis import HealthCheck, settings

# Some tests import onnxruntime before onnxpass has turned this off.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    from old_versions import known_fault  # It imports onnxruntime, so it follows the setting above.

    for item in items:
        if fault := known_fault(item.nodeid):
            item.add_marker(pytest.mark.skip(reason=fault))
