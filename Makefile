PYTHON ?= python3
BIN := .venv/bin
PIP := PIP_COMPILE=false $(BIN)/python -m pip --quiet
# On all cores, where pip would use one. Some packages ship a file that does not compile, which is harmless.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib bundle/scripts || true
PEERS_PIP := .venv-peers/bin/python -m pip --quiet
# pip's arguments for the build that fits this machine's driver and cards; empty without a card.
CUDA_TORCH := $(shell PYTHONPATH=bundle/scripts $(PYTHON) -m tachyvox.torch_build)
TORCH_KIND := $(or $(notdir $(lastword $(CUDA_TORCH))),cpu)
CPU_TORCH := torch==2.13.0

# Without bytecode, each process that a test starts takes three times as long to import torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint docs bench bench-scans gpu-kit

install: .venv/installed-$(TORCH_KIND)

demo: install
	rm -rf demo
	$(BIN)/python -m tachyvox.phantom demo/data
	$(BIN)/tachyvox train demo/data/train --output_dir demo/run --max_minutes 0.4 --cache memory
	$(BIN)/tachyvox predict demo/data/test --model demo/run --output_dir demo/predictions
	$(BIN)/tachyvox evaluate demo/data/test --predictions demo/predictions --output_dir demo/scores
	@echo "Open demo/run/report.html and demo/scores/report.html in a browser."
	@echo "demo/predictions has the segmentations of demo/data/test/images, for any NIfTI viewer."

test:
	$(MAKE) --no-print-directory --jobs 2 .venv/system-tools lint docs .venv/optional
	$(BIN)/pytest --quiet -rfEs --numprocesses 2 --dist loadfile

lint: install .venv/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# mkdocs.yml makes this fail on a broken link or anchor, and on a page that the navigation lacks.
docs: install .venv/test-tools
	$(BIN)/mkdocs build

# make bench HIPPOCAMPUS=FOLDER, the Decathlon's task 4. BENCH takes the options in benchmarks/peers/README.md.
bench: install .venv-peers/installed
	@test -n "$(HIPPOCAMPUS)" || { echo "Name the data: make bench HIPPOCAMPUS=FOLDER"; exit 2; }
	PYTHONPATH=benchmarks $(BIN)/python -m peers "$(HIPPOCAMPUS)" --folder build/bench $(BENCH)

# make bench-scans DATA=FOLDER, which holds datasets of whole scans. BENCH takes the options in benchmarks/scans/__main__.py.
bench-scans: install
	@test -n "$(DATA)" || { echo "Name the data: make bench-scans DATA=FOLDER"; exit 2; }
	PYTHONPATH=benchmarks $(BIN)/python -m scans "$(DATA)" --folder build/bench-scans $(BENCH)

# The wheels that benchmarks/gpu.sh needs on a Linux machine without internet.
KIT_PYTHON ?= 3.12
gpu-kit:
	rm -rf build/gpu-kit
	$(PYTHON) -m pip --quiet download --dest build/gpu-kit --no-deps --only-binary=:all: --python-version $(KIT_PYTHON) \
		$(foreach glibc,_2_28 _2_27 _2_17 2014 2010,--platform manylinux$(glibc)_x86_64) -r benchmarks/card/requirements.txt
	@du -sh build/gpu-kit

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The CPU build is several gigabytes smaller. It comes from wherever pip is set to look, else from PyTorch's index.
# On macOS the plain release is the CPU build.
install_cpu_torch = $(1) install "$(CPU_TORCH)+cpu" 2>/dev/null \
	|| $(1) install "$(CPU_TORCH)" --index-url https://download.pytorch.org/whl/cpu \
	|| $(1) install "$(CPU_TORCH)"

.venv/installed-cpu: setup.cfg | $(BIN)/python
	$(call install_cpu_torch,$(PIP))
	$(PIP) install --editable .
	$(COMPILE)
	touch $@

.venv/installed-cu%: setup.cfg | $(BIN)/python
	$(PIP) install $(firstword $(CUDA_TORCH)) 2>/dev/null || $(PIP) install $(CUDA_TORCH)
	$(PIP) install --editable .
	$(COMPILE)
	rm -f .venv/installed-*
	touch $@

.venv/test-tools: setup.cfg | install
	$(PIP) install --editable ".[test]"
	touch $@

# MONAI imports many of these whenever it finds them, which costs every command seconds. Only their own tests see them.
OPTIONAL := tensorboard wandb "mlflow-skinny>=3" alembic sqlalchemy onnx onnxruntime scikit-learn \
	jsonschema nbclient nbformat ipykernel playwright dcmqi slicerio opencv-python-headless
.venv/optional: setup.cfg | .venv/test-tools
	$(PIP) install --no-warn-conflicts --no-warn-script-location --prefix .venv/extras $(OPTIONAL)
	$(PIP) install --no-deps --prefix .venv/extras rt-utils  # it asks for an OpenCV that needs a screen
	cd .venv && ln -sfn extras/lib/python*/site-packages optional
	touch $@

# Chromium opens the report pages, and dciodvfy validates DICOM results.
.venv/system-tools: | $(BIN)/python
	@{ command -v chromium && command -v dciodvfy; } >/dev/null \
		|| { apt-get update -qq && apt-get install -qq --no-install-recommends chromium dicom3tools; } >/dev/null 2>&1 \
		|| echo "Chromium and dicom3tools could not be installed, so the tests that need them are skipped."
	@! { command -v chromium && command -v dciodvfy; } >/dev/null || touch $@

.venv-peers/installed: benchmarks/peers/requirements.txt benchmarks/peers/nnunet.txt
	$(PYTHON) -m venv .venv-peers
	$(call install_cpu_torch,$(PEERS_PIP))
	$(PEERS_PIP) install -r benchmarks/peers/requirements.txt
	$(PEERS_PIP) install --no-deps -r benchmarks/peers/nnunet.txt
	touch $@
