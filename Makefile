# Each target installs its own prerequisites. ARGS passes options: make serve ARGS="--port 50052"
# The version is not 3.15, because ONNX Runtime has no wheel for it.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock
# The programs that test-system installs from conda-forge and from Debian.
TOOLS := buf grpcurl prometheus nodejs=26 bubblewrap docker-compose \
	kubernetes-helm kubernetes-server kubernetes-client etcd
DEBIAN_TOOLS := chromium buildah debootstrap curl
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo)
PROTO := proto/dragoman/v1/translation.proto
generate_stubs = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTO)

.PHONY: serve test lint test-system load stubs format lock

serve: .venv/product
	exec $(BIN)/dragoman serve $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

lint: .venv/development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	rm -rf .venv/stubs && mkdir .venv/stubs && $(call generate_stubs,.venv/stubs)
	diff -r -x '*.proto' -x '*.json' -x '__*' .venv/stubs/dragoman proto/dragoman || { echo "Run: make stubs"; exit 1; }

# Runs the tests that need system tools or a fresh environment, and the slowest others.
test-system: .venv/development .tools/installed
	.tools/bin/buf lint proto
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest -m system $(ARGS)

load: .venv/development
	$(BIN)/python -m load.scenarios $(ARGS)

stubs: .venv/development
	$(call generate_stubs,proto)

format: .venv/development
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# Updates requirements.lock, keeping the pins that satisfy pyproject.toml unless ARGS=--upgrade.
lock: $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --extra dev --extra cuda --universal --python-version $(PYTHON_VERSION) \
		--no-header --no-annotate --output-file requirements.lock $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c '' 2>/dev/null || { \
		echo "This needs Python $(PYTHON_VERSION), and $(PYTHON) does not run. Install it, for example with"; \
		echo "'uv python install $(PYTHON_VERSION)', or give its path: make serve PYTHON=/path/to/python$(PYTHON_VERSION)"; \
		exit 1; } >&2
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing Dragoman into .venv"
	$(INSTALL) --editable .
	touch $@

.venv/development: pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing Dragoman and its development tools into .venv"
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/product

.tools/installed: Makefile
	@command -v micromamba >/dev/null || { echo "This needs micromamba, to install $(TOOLS)."; exit 1; }
	rm -rf .tools && micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --channel conda-forge $(TOOLS)
	$(AS_ROOT) apt-get update -qq
	$(AS_ROOT) apt-get install -qq -y --no-install-recommends $(DEBIAN_TOOLS) >/dev/null
	@# Only Debian has promtool. It is extracted, because installing it starts a public Prometheus.
	cd .tools && apt-get download -qq prometheus && dpkg --extract prometheus_*.deb debian
	mv .tools/debian/usr/bin/promtool .tools/bin && rm -r .tools/debian .tools/*.deb
	touch $@
