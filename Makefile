CARGO ?= cargo
PYTHON ?= python3
PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
TARGET := $(or $(CARGO_TARGET_DIR),target)
RELEASE := $(TARGET)/release
PACKAGE := build/python/hetu_runtime
METADATA := build/python/hetu_runtime-$(VERSION).dist-info
CORE := build/lib/lib_nccl_runtime.so
SYMBOLS := build/symbols.txt
COMMAND := build/bin/hetu-runtime
SHIMS := $(addprefix build/lib/,libc_runtime_api.so lib_mpi_runtime_api.so lib_mpi_nccl_runtime_api.so)
# For the versions of Hetu that take the host hash modulo 1000003.
MODULAR_SHIM := build/libexec/hetu-runtime/lib_mpi_nccl_runtime_api.so
# The array library of ABI version 1 is in build/lib.
ARRAY_SHIMS := $(foreach version,2 3 4 5 6,build/libexec/hetu-runtime/v$(version)/libc_runtime_api.so)
# For ABI version 6, whose arrays have a dtype.
TYPED_SHIMS := $(addprefix build/libexec/hetu-runtime/v6/,lib_mpi_runtime_api.so lib_mpi_nccl_runtime_api.so)
LATER_SHIMS := $(MODULAR_SHIM) $(ARRAY_SHIMS) $(TYPED_SHIMS)
API := libhetu_runtime.so
# Raise the number when a program built against the last release would no longer work.
SONAME := $(API).0

.PHONY: lib headers install package run test test-endurance test-slow lint check-kernels bench clean FORCE
.DELETE_ON_ERROR:
.SILENT: $(SYMBOLS) $(SHIMS) $(LATER_SHIMS) build/$(API)

lib: $(CORE) $(SHIMS) $(LATER_SHIMS) $(COMMAND)

$(RELEASE)/lib_nccl_runtime.so: FORCE
	$(CARGO) build --release --locked

$(RELEASE)/hetu-runtime: $(RELEASE)/lib_nccl_runtime.so ;

# `install` replaces the file instead of writing into it, so a running job keeps its copy.
$(CORE): $(RELEASE)/lib_nccl_runtime.so
	install -D $< $@

$(COMMAND): $(RELEASE)/hetu-runtime
	install -D $< $@

# A communicator's shim exports the core library's symbols that have its prefixes, and an array
# library's those of its ABI version.
SELECT_EXPORTS = awk -v prefixes='$(PREFIXES)' -f shims/select_prefixes.awk
%/libc_runtime_api.so: SELECT_EXPORTS = awk -v version=$(patsubst v%,%,$(subst lib,v1,$(notdir $(@D)))) -f shims/select_version.awk
build/lib/lib_mpi_runtime_api.so: PREFIXES := mpi_setup mpi
build/lib/lib_mpi_nccl_runtime_api.so: PREFIXES := mpi_setup mpi_nccl
$(MODULAR_SHIM): PREFIXES := mpi_setup mpi_nccl modular
%/v6/lib_mpi_runtime_api.so: PREFIXES := mpi_setup typed_mpi
%/v6/lib_mpi_nccl_runtime_api.so: PREFIXES := mpi_setup mpi_nccl modular typed_mpi_nccl

$(SYMBOLS): $(CORE)
	nm -D --defined-only $< > $@

LINK_SHIM = $(CC) -shared -fPIC -O2 -I. -DEXPORTS='"$@.inc"' $< -o $@ -Wl,-rpath,'$$ORIGIN',-z,nodelete

$(SHIMS) $(LATER_SHIMS): shims/forward.c $(wildcard shims/*.awk) $(SYMBOLS)
	mkdir -p $(@D)
	$(SELECT_EXPORTS) $(SYMBOLS) > $@.inc
	$(LINK_SHIM) $(CORE) -Wl,-soname,$(@F)
	rm $@.inc

build/$(API): shims/versioned.c $(SYMBOLS)
	sed -nE 's/.* (hetu_\w+)$$/DECLARE(\1)/p' $(SYMBOLS) > $@.inc
	$(LINK_SHIM) -Wl,-soname,$(SONAME),--filter,$(notdir $(CORE))
	rm $@.inc

# Nothing installed names the prefix, so the installation is relocatable.
install: ROOT = $(DESTDIR)$(PREFIX)
install: lib build/$(API)
	install -D -t "$(ROOT)/bin" $(COMMAND)
	install -D -t "$(ROOT)/lib" $(CORE) $(SHIMS)
	for shim in $(LATER_SHIMS); do install -D $$shim "$(ROOT)/$${shim#build/}" || exit; done
	install build/$(API) "$(ROOT)/lib/$(API).$(VERSION)"
	ln -sf $(API).$(VERSION) "$(ROOT)/lib/$(SONAME)"
	ln -sf $(SONAME) "$(ROOT)/lib/$(API)"
	install -D -m 644 -t "$(ROOT)/include/hetu" include/hetu/*.h
	for file in pkgconfig/hetu-runtime.pc $(addprefix cmake/HetuRuntime/HetuRuntime,Config.cmake ConfigVersion.cmake); do \
		sed 's/@VERSION@/$(VERSION)/; s/@SONAME@/$(SONAME)/' packaging/$${file##*/} > build/packaging.tmp && \
		install -D -m 644 build/packaging.tmp "$(ROOT)/lib/$$file" || exit; \
	done

# The module uses Python's stable ABI, so the build does not depend on an interpreter.
$(RELEASE)/lib_native.so: FORCE
	PYO3_NO_PYTHON=1 $(CARGO) build --release --locked -p hetu-runtime-python

# The Python package as it is installed, in build/python, with the entry points that PyTorch reads.
# Its directory is also a prefix.
package: lib $(RELEASE)/lib_native.so
	rm -rf $(PACKAGE) build/python/*.dist-info
	$(MAKE) -o lib install DESTDIR= PREFIX=$(PACKAGE)
	install -m 644 -t $(PACKAGE) $(wildcard $(addprefix python_compat/hetu_runtime/,*.py *.pyi py.typed))
	install -D -m 644 -t $(PACKAGE)/_torch python_compat/hetu_runtime/_torch/*.py
	install -m 644 -t build/python python_compat/_hetu_runtime_torch.py
	mkdir -p $(METADATA)
	printf 'Metadata-Version: 2.1\nName: hetu-runtime\nVersion: $(VERSION)\n' > $(METADATA)/METADATA
	sed -n '/^\[project.entry-points/,/^$$/{s/project.entry-points.//; s/"//g; p}' pyproject.toml > $(METADATA)/entry_points.txt
	install $(RELEASE)/lib_native.so $(PACKAGE)/_native.abi3.so

# With pip 25.1, the dependency groups of pyproject.toml can be installed by name.
.venv/%.ok: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet 'pip>=25.1'
	.venv/bin/pip install --quiet --group $*
	touch $@

# Updates the committed headers after a change to an exported function.
headers:
	UPDATE_HEADERS=1 $(CARGO) test --locked --lib

run: lib
	$(COMMAND) run -n 2 $(PYTHON) examples/all_reduce.py build/lib

# With cached bytecode, the later passes collect faster.
PYTEST := PYTHONDONTWRITEBYTECODE= .venv/bin/pytest
# Many tests mostly sleep, so there are more workers than cores.
PARALLEL_PYTEST := $(PYTEST) --dist worksteal -n 6

test: package .venv/test.ok $(if $(wildcard /dev/nvidiactl),.venv/cuda.ok)
	$(CARGO) test --locked
	$(CARGO) test --locked --release --manifest-path tests/loom/Cargo.toml --target-dir $(TARGET)/loom
	$(PARALLEL_PYTEST) -m 'not (timing or serial or endurance or slow)'
	$(PARALLEL_PYTEST) -n 3 -m 'timing and not endurance'
	$(PYTEST) -m 'serial and not endurance'

test-endurance: package .venv/test.ok $(if $(wildcard /dev/nvidiactl),.venv/cuda.ok)
	$(PARALLEL_PYTEST) -m 'endurance and not (timing or serial)'
	$(PYTEST) -m 'endurance and (timing or serial)'

test-slow: package .venv/test.ok
	.venv/bin/pytest -m slow

lint: package .venv/test.ok .venv/lint.ok .venv/cuda.ok check-kernels
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked --manifest-path tests/loom/Cargo.toml --target-dir $(TARGET)/loom --all-targets -- -D warnings
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	CARGO=$(CARGO) scripts/check-aarch64

# The first NVRTC of each CUDA version rejects code that later ones accept. Only the last of
# CUDA 12 targets its newest GPUs.
NVRTCS := $(addprefix .venv/nvrtc-,12.0 12.9 13.0)

$(NVRTCS): .venv/nvrtc-%: | .venv/test.ok
	.venv/bin/pip install --quiet --no-deps --target $@ 'nvidia-cuda-nvrtc$(if $(filter 12.%,$*),-cu12)==$*.*'

# The ignored library tests compile every kernel for the oldest and the newest architecture of each
# NVRTC. HETU_CUDA_LIB hides any driver, which could reject an NVRTC.
check-kernels: $(NVRTCS)
	for directory in $(abspath $^); do \
		HETU_CUDA_LIB=/dev/null HETU_NVRTC_LIB=$$(echo $$directory/nvidia/*/lib/libnvrtc.so.*) \
			$(CARGO) test --locked --lib -- --ignored || exit; \
	done

bench: package .venv/test.ok
	.venv/bin/python benches/run.py

clean:
	$(CARGO) clean
	rm -rf build .venv
