PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# These two need torch, which the other targets do without.
KERAS_VENV ?= .venv-keras
BENCH_VENV ?= .venv-benchmarks
# OpenCV 4 and 5 are one package, so 4 needs an environment of its own.
OPENCV4_VENV ?= .venv-opencv4
# The oldest versions that pyproject.toml allows. CI gives this one Python 3.10.
LOWEST_VENV ?= .venv-lowest

.PHONY: test test-lowest test-keras test-opencv4 lint demo docs

test: $(VENV)/installed
	$(BIN)/pytest -q -n auto

test-lowest: $(LOWEST_VENV)/installed
	$(LOWEST_VENV)/bin/pytest -q -n auto

test-keras: $(KERAS_VENV)/installed
	$(KERAS_VENV)/bin/pytest -q tests/keras_import

test-opencv4: $(OPENCV4_VENV)/installed
	$(OPENCV4_VENV)/bin/pytest -q tests/targets -k opencv

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/installed
	$(BIN)/hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx --local-dir build/minilm
	$(BIN)/onnxpass optimize build/minilm/onnx/model.onnx -o build/minilm/optimized.onnx --require-verified

docs: $(VENV)/installed
	$(BIN)/python docs/generate_pass_reference.py > docs/passes.md
	$(BIN)/python docs/generate_api_reference.py > docs/api.md

benchmark-targets: $(BENCH_VENV)/installed $(OPENCV4_VENV)/installed
	$(BENCH_VENV)/bin/pip install -q -e ".[openvino,opencv,tract]"
	$(BENCH_VENV)/bin/python benchmarks/targets.py matrix
	$(BENCH_VENV)/bin/python benchmarks/targets.py node-tests
	$(OPENCV4_VENV)/bin/python benchmarks/targets.py matrix --runtimes opencv --corpus build/benchmarks/corpus
	$(OPENCV4_VENV)/bin/python benchmarks/targets.py node-tests --runtimes opencv

benchmark-precision: $(BENCH_VENV)/installed
	$(BENCH_VENV)/bin/python benchmarks/precision.py

# benchmark-nodes, benchmark-latency or benchmark-cost
benchmark-%: $(BENCH_VENV)/installed
	$(BENCH_VENV)/bin/python benchmarks/run.py $*

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

$(LOWEST_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/pip install -q -e ".[view]" onnx==1.19.0 onnxruntime==1.23.0 hatchling hypothesis pytest-xdist
	touch $@

$(KERAS_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(KERAS_VENV)
	$(KERAS_VENV)/bin/pip install -q -e ".[keras]" torch==2.13.0 hypothesis pytest
	touch $@

$(OPENCV4_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(OPENCV4_VENV)
	$(OPENCV4_VENV)/bin/pip install -q -e . "opencv-python-headless<5" hypothesis pytest
	touch $@

$(BENCH_VENV)/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install -q -e . -r benchmarks/requirements.txt
	touch $@
