PYTHON ?= python3
BIN := .venv/bin
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto
INSTALLED := .venv/installed
PEERS := $(patsubst bench/peers/requirements/%.txt,.peers/%/installed,$(wildcard bench/peers/requirements/*.txt))

.PHONY: demo test test-bounds test-bounds-quick test-sanitized test-mushroom lint reference bench bench-peers bench-box2d

demo: $(INSTALLED)
	$(BIN)/fastabs demo

test: $(INSTALLED)
	$(PYTEST)

test-bounds: $(INSTALLED)
	NUMBA_BOUNDSCHECK=1 $(PYTEST)

# Between them, these use every public name and compare the kernels with their references.
test-bounds-quick: $(INSTALLED)
	NUMBA_BOUNDSCHECK=1 $(PYTEST) -k "contract or examples_run or naive"

# The Cython loops work through pointers, which only a sanitizer can check. Needs GCC on Linux.
test-sanitized: .sanitized/fastabs_ext/__init__.py
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc $(PYTEST) --capture=sys -o pythonpath=".sanitized ." \
	tests/recommender/test_lga.py tests/recommender/solvers tests/clicklog/formats/test_webscope.py

.sanitized/fastabs_ext/__init__.py: $(INSTALLED)
	CFLAGS="-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all" \
	$(BIN)/python setup.py -q build_ext --force --build-lib .sanitized --build-temp .sanitized/temp
	cp fastabs_ext/__init__.py $@

test-mushroom: .peers/mushroom/installed
	.peers/mushroom/bin/pip install -q .
	.peers/mushroom/bin/python examples/mushroom_features.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: $(INSTALLED)
	$(BIN)/python -m tools.reference

bench: $(INSTALLED)
	$(BIN)/pytest -q bench -m "not peers" --ratios out/bench.json

bench-peers: $(INSTALLED) $(PEERS)
	$(BIN)/pytest -q bench -m peers --ratios out/bench-peers.json

bench-box2d: .box2d/installed
	.box2d/bin/python -m bench.agents.defaults LunarLander-v3
	.box2d/bin/python -m bench.selection.discovery_accuracy LunarLander --runs 20
	.box2d/bin/python -m bench.selection.overconfidence LunarLander --runs 4

# Box2D has no wheel for Python 3.14 or later, so it is built from source, with SWIG and a C++ compiler.
.box2d/installed: $(INSTALLED)
	$(PYTHON) -m venv .box2d
	.box2d/bin/pip install -q -e . swig
	PATH="$(CURDIR)/.box2d/bin:$$PATH" .box2d/bin/pip install -q "gymnasium[box2d]"
	touch $@

$(INSTALLED): pyproject.toml setup.py $(wildcard fastabs_ext/*.pyx fastabs_ext/*.pxd fastabs_ext/*.h)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.peers/%/installed: bench/peers/requirements/%.txt
	$(PYTHON) -m venv .peers/$*
	.peers/$*/bin/pip install -q -r $<
	touch $@

# Needs clang. Each target runs for FUZZ_SECONDS. Findings are saved as .fuzz/TARGET-crash-*, and the corpus in
# .fuzz/corpus is kept between runs.
FUZZ_SECONDS ?= 900
FUZZ = .fuzz/env/bin/python tests/clicklog/formats/fuzz.py $* .fuzz/corpus/$* \
	-max_total_time=$(FUZZ_SECONDS) -max_len=2048 -timeout=20 -artifact_prefix=.fuzz/$*-
.PHONY: fuzz
fuzz: fuzz-webscope fuzz-tokenizers fuzz-tables fuzz-vowpal_wabbit

fuzz-webscope fuzz-tokenizers: fuzz-%: .fuzz/lib/built
	LD_PRELOAD="$$(.fuzz/env/bin/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH=.fuzz/lib:. $(FUZZ)

# These exercise Python code, which AddressSanitizer would only slow down.
fuzz-tables fuzz-vowpal_wabbit: fuzz-%: .fuzz/env/installed $(INSTALLED)
	PYTHONPATH=. $(FUZZ)

.fuzz/env/installed:
	$(PYTHON) -m venv .fuzz/env
	.fuzz/env/bin/pip install -q atheris cython isal lazy_loader numpy pyarrow scipy setuptools
	touch $@

.fuzz/lib/built: .fuzz/env/installed $(wildcard fastabs_ext/*.pyx fastabs_ext/*.pxd)
	CC=clang LDSHARED="clang -shared" \
	CFLAGS="-O1 -g -fsanitize=address,fuzzer-no-link,bounds,shift -fsanitize-trap=bounds,shift" \
	.fuzz/env/bin/python setup.py -q build_ext --force --build-lib .fuzz/lib --build-temp .fuzz/temp
	cp fastabs_ext/__init__.py .fuzz/lib/fastabs_ext/
	touch $@
