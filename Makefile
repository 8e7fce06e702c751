# The front door. CMake does the building; pass it options with CMAKE_FLAGS, such as CMAKE_FLAGS=-DFFN_CUDA=OFF.
BUILD ?= build/release
PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
VENV := .venv
SOURCES = $(shell git ls-files '*.c' '*.h' '*.cpp' '*.cu' '*.cuh')
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all run test test-c test-python test-install wheel python lint format clean

all:
	cmake -S . -B $(BUILD) $(CMAKE_FLAGS)
	cmake --build $(BUILD) -j $(JOBS)

# With no NVIDIA driver, GPU kernels could not run, so this does not wait for them to compile.
NO_GPU = $(if $(shell command -v nvidia-smi)$(wildcard /dev/nvidiactl),,-DFFN_CUDA=OFF)
run: RUN_BUILD = $(if $(NO_GPU),build/cpu,$(BUILD))
run:
	$(if $(NO_GPU),@echo "ffnkit: no NVIDIA driver found; this run is CPU-only")
	cmake -S . -B $(RUN_BUILD) $(NO_GPU) $(CMAKE_FLAGS)
	cmake --build $(RUN_BUILD) -j $(JOBS) --target ffnkit-bench
	$(RUN_BUILD)/ffnkit-bench $(ARGS)

test: test-c test-python

test-c: all
	ctest --test-dir $(BUILD) --output-on-failure

$(VENV)/ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

python: $(VENV)/ready
	CMAKE_ARGS="$(CMAKE_FLAGS)" $(VENV)/bin/python -m pip install --quiet --no-build-isolation -Cbuild-dir=build/python .

test-python: python
	$(VENV)/bin/python -m pytest

wheel: $(VENV)/ready
	rm -rf dist
	CMAKE_ARGS="$(CMAKE_FLAGS)" $(VENV)/bin/python -m pip wheel --quiet --no-deps --no-build-isolation -Cbuild-dir=build/python -w dist .

# Apart from the two that it starts from, its builds take their options from the variable CMAKE_ARGS.
test-install: all wheel
	tests/install/c.sh $(BUILD)
	tests/install/python.sh dist/*.whl $(VENV)/bin/python

lint: all python
	clang-format --dry-run --Werror $(SOURCES)
	shellcheck -x -P SCRIPTDIR .ci/run tests/install/*.sh
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/python .ci/tidy.py $(BUILD) build/python $(ALSO_TIDY)

format: $(VENV)/ready
	clang-format -i $(SOURCES)
	$(VENV)/bin/ruff check --fix-only
	$(VENV)/bin/ruff format

clean:
	rm -rf build
