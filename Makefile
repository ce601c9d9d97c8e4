PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint papers old-runtime simulators

run: .venv/installed
	$(BIN)/hamtorch compare $(ARGS)

# Two workers share the cores, so an idle thread must sleep and not spin.
test: .venv/installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal -rfEs $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

papers: .venv/installed
	$(BIN)/python -m experiments.papers $(ARGS)

# The tests also run exported files in this release, whose int64 reductions are wrong on x86.
old-runtime: .venv/old-runtime/onnxruntime

.venv/old-runtime/onnxruntime: | .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-compile \
		--target .venv/old-runtime onnxruntime==1.21.0

# The tests run NIR graphs in these too. They pin torchvision and an older nir, which they do not
# need for that, so they go without their dependencies.
simulators: .venv/simulators/norse

.venv/simulators/norse: | .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-compile \
		--target .venv/simulators norse==1.1.0 sinabs==3.1.3 pbr==7.1.3

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check torch==2.13.0
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev,experiments]"
	touch $@
