# Each target makes the environment that it needs, in .venv.

PYTHON ?= python3
# Further extras for the environment: "oracles" adds the tests against torch and transformers.
EXTRAS ?=
BIN := .venv/bin

# cuda13 or cuda12, whichever the driver runs; nothing without a driver.
CUDA := $(shell $(PYTHON) -c "import ctypes; v = ctypes.c_int(); \
	ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(ctypes.byref(v)); \
	print('cuda13' if v.value >= 13000 else 'cuda12' if v.value >= 12000 else '')" 2>/dev/null)

comma := ,
space := $() $()
# $(call installed,EXTRAS) names a file that records the installation of those extras.
installed = .venv/with-$(subst $(space),-,$(strip $(1) $(CUDA) $(subst $(comma),$(space),$(EXTRAS)))).done

SUFFIX := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))")
EXTENSION := vispipe/base/_native$(SUFFIX)
# The folders themselves are listed so that removing a file counts as a change.
NATIVE := CMakeLists.txt $(wildcard native/* native/*/* kernels/*/*.cuh)

.PHONY: demo demo-notice test test-all test-vllm release-check lint in-place compiler
.PRECIOUS: .venv/with-%.done

# This cancels pip's --quiet, so that a newcomer sees the downloads and the build go on.
demo: export PIP_VERBOSE := 1
demo: demo-notice $(call installed,base)
	$(BIN)/vispipe run demo sample_images -o out --overwrite
	@echo
	@echo "out/ now holds a 3x224x224 bf16 tensor for each image in sample_images/, made as"
	@echo "configs/demo.toml says. out/manifest.jsonl lists them. To read the first:"
	@echo
	@echo "  source .venv/bin/activate"
	@echo "  python"
	@echo "  >>> import vispipe"
	@echo "  >>> source, tensors = next(vispipe.read_output('out'))"
	@echo "  >>> tensors['pixel_values'].shape"
	@echo
	@echo "docs/tutorial.md goes on from here."

demo-notice:
	@echo "Installing vispipe into .venv. The first time, compiling its C++ takes a few minutes."

# Each core has a worker, so torch's own threads would only spin against one another.
test: test-environment
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE \
		$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: test-environment
test-environment: $(call installed,test)

# With every library, and with the tests that are too slow for each change.
test-all:
	VISPIPE_ALL_TESTS=1 $(MAKE) test EXTRAS=oracles,examples,integrations,wgpu

release-check: demo test-all
	.ci/release-check

# vLLM pins its own torch and transformers, and takes 9 GB, so it has an environment of its own.
VLLM_ENV ?= build/vllm
test-vllm: compiler
	$(PYTHON) -m venv $(VLLM_ENV)
	$(VLLM_ENV)/bin/python -m pip install --quiet uv
	$(VLLM_ENV)/bin/uv pip install --quiet --python $(VLLM_ENV) --reinstall-package vispipe vllm==0.36.0 .
	$(VLLM_ENV)/bin/python tests/scenarios/vllm_scenario.py

lint: $(call installed,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds the extension with the CMake and nanobind at hand: no environment, and no network.
in-place: compiler
	cmake -S . -B build/in-place$(basename $(SUFFIX)) -G Ninja --log-level=WARNING \
		-DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	cmake --build build/in-place$(basename $(SUFFIX))

compiler:
	$(if $(shell command -v $(firstword $(CXX))),,$(error vispipe needs a C++17 compiler: \
		run "apt install g++", "dnf install gcc-c++" or "xcode-select --install"))

$(BIN)/python: | compiler
	$(PYTHON) -m venv .venv

# The build's tools stay in the environment, so that it compiles only what has changed.
# setuptools is for the dependencies that have no wheel.
.venv/tools.done: pyproject.toml | $(BIN)/python
	$(BIN)/python -c "import tomllib; file = open('$<', 'rb'); \
		print(*tomllib.load(file)['build-system']['requires'], sep='\n')" > .venv/tools.txt
	$(BIN)/python -m pip install --quiet --requirement .venv/tools.txt cmake ninja "setuptools>=70.1"
	touch $@

# The installation makes the extension, and runs again if that is missing.
$(EXTENSION):

.venv/vispipe.done: .venv/tools.done $(NATIVE) $(EXTENSION)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

# Adding extras needs no new installation of vispipe itself.
.venv/with-%.done: pyproject.toml | .venv/vispipe.done
	$(BIN)/python -c "import sys, tomllib; project = tomllib.load(open('$<', 'rb'))['project']; \
		extras = [project['optional-dependencies'][name] for name in sys.argv[1:]]; \
		print(*sum(extras, project['dependencies']), sep='\n')" \
		$(filter-out base,$(subst -,$(space),$*)) > $(@:.done=.txt)
	$(BIN)/python -m pip install --quiet --requirement $(@:.done=.txt)
	touch $@
