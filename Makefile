PYTHON ?= python3
VENV ?= .venv
# Pinned for development only; `make TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
SAMPLE := samples/smollm2-135m.safetensors

.PHONY: install demo test test-aarch64 test-engines lint clean

# A second make sees that a new installation has built the extension, where this one would not.
install: $(VENV)/.installed
	@$(MAKE) -s $(VENV)/.built

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ $(VENV)/.built

$(VENV)/.built: $(wildcard native/*.* gpu/*/*.h)
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

demo: install
	mkdir -p demo
	$(BIN)/kvcodec compress $(SAMPLE) demo/cache.kvc --force
	$(BIN)/kvcodec info demo/cache.kvc
	$(BIN)/kvcodec verify demo/cache.kvc
	$(BIN)/kvcodec decompress demo/cache.kvc demo/cache.safetensors --force
	$(BIN)/python samples/restore_pages.py demo/cache.kvc $(SAMPLE)

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

test-aarch64: install
	PYTHON=$(BIN)/python tests/aarch64/install $(VENV)/aarch64
	KVCODEC_AARCH64=$(VENV)/aarch64 $(BIN)/pytest tests/aarch64

test-engines: install
	tests/engines/run $(VENV)/engines

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build demo dist *.egg-info kvcodec/*.so
