PYTHON ?= python3
# tensorrt where there is an NVIDIA driver, and rtx where there is none. Set it empty for neither.
TENSORRT_EXTRA ?= $$($(PYTHON) scripts/choose_extra.py)
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALLED := .venv/.installed

.PHONY: demo test lint test-slow bench bench-training

demo: $(INSTALLED)
	$(BIN)/pipe run

# Two at a time, since most tests wait on one core for imports. Idle OpenMP threads must then not spin.
test: lint
	@$(BIN)/python -m compileall -q pipeline stages
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/inference.py $(DATA)

bench-training: $(INSTALLED)
	$(BIN)/python benchmarks/training.py $(DATA)

$(INSTALLED): pyproject.toml
	@extra=$(TENSORRT_EXTRA) && set -x && \
		$(PYTHON) -m venv .venv && \
		$(BIN)/python -m pip install --editable ".[dev,openvino$${extra:+,$$extra}]"
	@$(BIN)/python -m compileall -q pipeline stages
	@touch $@
