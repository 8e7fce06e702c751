# The front door. CMake does the building; pass it options with CMAKE_FLAGS, such as CMAKE_FLAGS=-DFFN_CUDA=OFF.
BUILD ?= build/release
PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
VENV := .venv
PIP ?= $(VENV)/bin/python -m pip
SOURCES = $(wildcard $(shell git ls-files '*.c' '*.h' '*.cpp' '*.cu' '*.cuh'))
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all run test test-c test-python test-install sysroot wheel python lint lint-text lint-types lint-c format clean
.PHONY: llama llama-programs test-llama test-vllm

# The wheel compiles the same GPU code as the library, so with ccache it is compiled once. ccache takes -gencode for a
# debug option, and would hash the build folder too.
ifneq ($(shell command -v ccache),)
export CMAKE_C_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_NOHASHDIR ?= 1
endif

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
	$(PIP) install --quiet --no-compile -r requirements-dev.txt
	touch $@

# Links the library that `all` has built.
python: all $(VENV)/ready
	cmake --install $(BUILD) --prefix $(BUILD)/installed >/dev/null
	CMAKE_ARGS="$(CMAKE_FLAGS) -DFFN_PREBUILT=$(abspath $(BUILD))/installed" $(VENV)/bin/python -m pip install \
	  --quiet --no-build-isolation -Cbuild-dir=$(BUILD)/python .

test-python: python
	$(VENV)/bin/python -m pytest

# A wheel for PyPI must run on glibc 2.28, so it is compiled against that. On such a system, pass SYSROOT=/.
OLD_GLIBC ?= build/glibc-2.28
SYSROOT ?= $(OLD_GLIBC)/$(shell uname -m)-conda-linux-gnu/sysroot
CONDA ?= $(firstword $(shell command -v micromamba mamba conda))
sysroot: $(SYSROOT)
$(SYSROOT):
	$(if $(CONDA),,$(error make wheel needs micromamba, mamba or conda to fetch glibc 2.28, or SYSROOT=its folder))
	$(CONDA) create --yes --quiet --prefix $(abspath $(OLD_GLIBC)) --override-channels --channel conda-forge \
	  sysroot_linux-$(subst x86_64,64,$(shell uname -m))=2.28

OLD_HEADERS = -isysroot $(abspath $(SYSROOT))
OLD_LIBRARIES = --sysroot=$(abspath $(SYSROOT)) $(foreach flag,-B -L,$(flag)$(abspath $(SYSROOT))/usr/lib64)
wheel: $(VENV)/ready | $(SYSROOT)
	rm -rf dist build/wheel/*.whl
	CFLAGS="$(OLD_HEADERS) $(OLD_LIBRARIES)" CMAKE_ARGS="$(CMAKE_FLAGS)" $(VENV)/bin/python -m pip wheel --quiet \
	  --no-deps --no-build-isolation -Cbuild-dir=build/wheel -w build/wheel .
	PATH="$(abspath $(VENV))/bin:$$PATH" auditwheel repair --plat manylinux_2_28_$(shell uname -m) --only-plat \
	  --wheel-dir dist build/wheel/*.whl

# Apart from the two that it starts from, its builds take their options from the variable CMAKE_ARGS.
test-install: all wheel
	tests/install/c.sh $(BUILD)
	tests/install/toolkit.sh
	CONDA=$(CONDA) tests/install/python.sh dist/*.whl $(VENV)/bin/python
	tests/install/oldest.sh dist/*.whl $(VENV)/bin/uv

# llama.cpp is fetched when the back end is configured, and built for this processor. Without GGML_BACKEND_DL, most of
# its programs would ignore GGML_BACKEND_PATH.
LLAMA ?= build/llama
LLAMA_SOURCE = $(LLAMA)/fetched/llama.cpp
LLAMA_FLAGS ?= -DCMAKE_C_FLAGS=-march=native -DCMAKE_CXX_FLAGS=-march=native
LLAMA_PROGRAMS ?= llama-bench llama-completion llama-perplexity llama-quantize
llama-programs:
	cmake -S . -B $(LLAMA) -DFFN_GGML=ON -DFFN_BENCH=OFF $(CMAKE_FLAGS) -DFFN_CUDA=OFF
	cmake --build $(LLAMA) -j $(JOBS) --target ggml-ffnkit
	cmake -S $(LLAMA_SOURCE) -B $(LLAMA)/llama.cpp -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF \
	  -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF $(LLAMA_FLAGS)
	cmake --build $(LLAMA)/llama.cpp -j $(JOBS) --target ggml-cpu $(LLAMA_PROGRAMS)

$(LLAMA)/smollm2.gguf: | $(VENV)/ready
	$(VENV)/bin/python $(LLAMA_SOURCE)/convert_hf_to_gguf.py --outtype q8_0 --outfile $@ \
	  "$$($(VENV)/bin/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include '*.safetensors')"

llama: llama-programs $(LLAMA)/smollm2.gguf
	GGML_BACKEND_PATH=$(LLAMA)/libggml-ffnkit.so $(LLAMA)/llama.cpp/bin/llama-completion -m $(LLAMA)/smollm2.gguf \
	  --single-turn --temp 0 --predict 48 --prompt "What is the capital of France?"

test-llama: LLAMA = build/llama-test
test-llama:
	$(MAKE) llama-programs $(LLAMA)/smollm2.gguf LLAMA=$(LLAMA) LLAMA_FLAGS="-C tests/ggml/build_quickly.cmake" \
	  LLAMA_PROGRAMS="llama-simple test-backend-ops"
	tests/ggml/run.sh $(LLAMA)

VLLM ?= vllm==0.24.0
test-vllm: wheel
	tests/vllm/run.sh dist/*.whl $(VENV)/bin/uv "$(VLLM)" $(PYTEST_FLAGS)

lint: lint-text lint-types lint-c

lint-text: $(VENV)/ready
	clang-format --dry-run --Werror $(SOURCES)
	shellcheck -x -P SCRIPTDIR .ci/run tests/*/*.sh
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/python .ci/cycles.py

lint-types: $(VENV)/ready
	$(VENV)/bin/mypy

lint-c: python
	$(VENV)/bin/python .ci/tidy.py $(BUILD) $(BUILD)/python $(ALSO_TIDY)

format: $(VENV)/ready
	clang-format -i $(SOURCES)
	$(VENV)/bin/ruff check --fix-only
	$(VENV)/bin/ruff format

clean:
	rm -rf build
