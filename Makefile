PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SEEDS ?= 1000
# The install leaves it to Python to compile what it imports, once. Many images turn that cache off.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-real-time test-simulation lint format soak soak-simulation soak-tests bench bench-quick image image-demo

demo: $(INSTALLED)
	$(BIN)/node demo $(ARGS)

test: $(INSTALLED)
	@$(MAKE) --no-print-directory --jobs 2 --keep-going test-real-time test-simulation

test-real-time: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m "not soak and not swarm" --ignore tests/simulation
	$(BIN)/pytest -q -m "swarm and not soak" --ignore tests/simulation

# These run on a virtual clock, so they can take whatever time the others leave.
test-simulation: $(INSTALLED)
	nice -n 19 $(BIN)/pytest -q -n 2 --dist worksteal tests/simulation

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict --num-workers 2
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

soak: soak-simulation soak-tests

soak-simulation: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.simulation.seeds 0 $(SEEDS) liars
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.simulation.seeds 0 $$(($(SEEDS) / 5))

soak-tests: $(INSTALLED)
	$(BIN)/pytest -m soak $(ARGS)

# One file of tests/soak/: `make soak-crashes` runs test_crashes.py.
soak-%: $(INSTALLED)
	$(BIN)/pytest -m soak tests/soak/test_$*.py $(ARGS)

bench: $(INSTALLED)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

bench-quick:
	$(MAKE) bench ARGS="--quick $(ARGS)"

# The CPU image, built with buildah. Neither target needs Docker or .venv.
image:
	deploy/buildah.sh build

image-demo: image
	deploy/buildah.sh run demo $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"swarm-node needs Python 3.11 or later; name one with: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -qq -c constraints.txt --upgrade pip
	$(BIN)/pip install --no-compile -c constraints.txt -e ".[dev]"
	touch $@
