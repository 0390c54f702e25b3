"""Running models in onnxruntime: feeds, comparison, verification and latency."""
