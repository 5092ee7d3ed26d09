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

.PHONY: demo test lint
.PRECIOUS: .venv/with-%.done

demo: $(call installed,base)
	$(BIN)/vispipe run demo sample_images -o out --overwrite

test: $(call installed,test)
	$(BIN)/python -m pytest -n auto --maxprocesses 8

lint: $(call installed,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%.done: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable \
		".$(subst [],,[$(subst $(space),$(comma),$(filter-out base,$(subst -,$(space),$*)))])"
	touch $@
