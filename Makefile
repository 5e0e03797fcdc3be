PYTHON ?= python3
# tensorrt where there is an NVIDIA driver, and rtx where there is none. Set it empty for neither.
TENSORRT_EXTRA ?= $$($(PYTHON) scripts/choose_extra.py)
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALLED := .venv/.installed

LAVAPIPE := .venv/lavapipe
SERVING_PEERS := .venv/serving-peers
TRITON_SCHEMA := .venv/triton
TRITON_SERVER := .venv/triton-server
# With no virtual environment, test-gpu takes the machine's own Python, and installs nothing.
GPU_PYTHON ?= $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))

.PHONY: demo test lint keywords test-slow test-install test-gpu bench bench-training bench-archives bench-transformer bench-mobile bench-compression bench-serving

demo: $(INSTALLED)
	$(BIN)/pipe run

# Two at a time, since most tests wait on one core for imports. Idle OpenMP threads must then not spin.
test: lint $(LAVAPIPE) $(TRITON_SCHEMA)
	@$(BIN)/python -m compileall -q pipe_classifier pipeline stages
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The types of the Python API's keywords, from the declared options.
keywords: $(INSTALLED)
	$(BIN)/python -m stages.api.generate_keywords

test-slow: $(INSTALLED) $(TRITON_SCHEMA) $(TRITON_SERVER)
	$(BIN)/pytest -m slow

test-install: $(INSTALLED)
	$(BIN)/pytest -m install

test-gpu:
	PYTHONPATH="$(CURDIR)" $(GPU_PYTHON) benchmarks/gpu.py $(if $(DATA),--data $(DATA)) $(if $(SAVE),--save $(SAVE))

bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/inference.py $(DATA)

bench-training: $(INSTALLED)
	$(BIN)/python benchmarks/training.py $(DATA)

bench-archives: $(INSTALLED)
	$(BIN)/python benchmarks/archives.py $(DATA) $(BUNDLE)

bench-transformer: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/transformer_int8.py $(BUNDLE)

bench-mobile: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/mobile_int8.py $(DATA)

bench-compression: $(INSTALLED)
	$(BIN)/python benchmarks/compression_speed.py $(BUNDLE) $(DATA)

bench-serving: $(INSTALLED) $(SERVING_PEERS)
	$(BIN)/python benchmarks/serving.py $(BUNDLE) $(DATA) --peers $(SERVING_PEERS)/bin/python

# Kept apart, since BentoML brings about a hundred packages.
$(SERVING_PEERS): | $(INSTALLED)
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet litserve bentoml openvino pillow

# A software Vulkan driver, on which ONNX Runtime's device path runs for real. Debian's Mesa is too old.
$(LAVAPIPE): | $(INSTALLED)
	@[ "$$(uname)" = Linux ] && micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --channel conda-forge \
		mesa-lavapipe libvulkan-loader || echo "No software Vulkan driver was installed, so the WebGPU tests skip."

# Kept apart and without its dependencies, since its pins would downgrade protobuf.
$(TRITON_SCHEMA): | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ tritonclient

# This wheel holds a real server, for glibc 2.35 or later. Kept apart too, as it would downgrade NumPy.
$(TRITON_SERVER): | $(INSTALLED)
	@[ "$$(uname -sm)" = "Linux x86_64" ] && $(BIN)/python -m pip install --quiet --no-deps --target $@ \
		nvidia-pytriton==0.7.0 || echo "No Triton server was installed, so its tests skip."

$(INSTALLED): pyproject.toml
	@extra=$(TENSORRT_EXTRA) && set -x && \
		$(PYTHON) -m venv .venv && \
		$(BIN)/python -m pip install --editable ".[dev,openvino,serve$${extra:+,$$extra}]"
	@$(BIN)/python -m compileall -q pipe_classifier pipeline stages
	@touch $@
