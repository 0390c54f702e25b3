import os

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
