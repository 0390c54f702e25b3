PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test lint demo docs

test: $(VENV)/installed
	$(BIN)/pytest -q -n auto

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

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
