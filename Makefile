# `make demo`, `make test` and `make test-all` set up all that they need below this folder. CONTRIBUTING.md lists the suites.
PYTHON ?= python3
JOBS ?= 3
WHEELS ?= dist/gpu-wheels
# With SKIPS=fail, as in CI, a test that cannot run here fails its suite.
SKIPS ?= allow
export SKIPS

BIN := $(CURDIR)/.venv/bin
VISION := $(CURDIR)/.venv-vision/bin
export PATH := $(PATH):$(BIN)
export SERVER_BIN := $(BIN)
export SAGEMAKER_TOOLKITS := $(CURDIR)/.venv-toolkits
export HF_HUB_DISABLE_TELEMETRY := 1
export ORT_DISABLE_TELEMETRY := 1
export AWS_EC2_METADATA_DISABLED := true

FLAGS := -q -ra --durations=5 $(if $(filter fail,$(SKIPS)),-p no_skips)
PYTEST := env PYTHONPATH=$(CURDIR)/tests/plugins $(BIN)/pytest $(FLAGS)
# The SageMaker toolkits listen on every interface, so they get a network of their own.
OFFLINE := unshare --net $(if $(filter 0,$(shell id -u)),,--map-root-user) sh -c 'ip link set lo up && exec "$$@"' sh
OWN_PORTS := PYTHONPATH=$(CURDIR)/tests/plugins PYTEST_PLUGINS=own_ports
# A conformance case that cannot run has not passed.
NO_SKIPS := $(OWN_PORTS),no_skips

# The longest first.
LIGHT := e2e-1 e2e-2 e2e-3 unit drills torchserve lint
HEAVY := cgroup2 hub vision mms drills-mms drills-typed peers sagemaker install pythons kubernetes gpu-stand-ins
SIDE_BY_SIDE := --jobs=$(JOBS) --keep-going --output-sync=target

.PHONY: demo test test-all e2e ray gpu gpu-wheels $(LIGHT) $(HEAVY)

demo: .venv-demo/ready
	.venv-demo/bin/python examples/sentiment/demo.py

test: .venv/ready
	$(MAKE) $(SIDE_BY_SIDE) $(LIGHT)

# Ray runs alone, as a node gives up if it cannot start within seconds.
test-all: test
	$(MAKE) $(SIDE_BY_SIDE) $(HEAVY); others=$$?; $(MAKE) ray && exit $$others

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

unit: .venv/ready
	$(PYTEST) tests/unit tests/fuzz

e2e: e2e-1 e2e-2 e2e-3
e2e-1: .venv/ready
	$(PYTEST) tests/e2e --ignore-glob 'tests/e2e/test_[g-z]*'
e2e-2: .venv/ready
	$(PYTEST) tests/e2e/test_[g-r]*.py
e2e-3: .venv/ready
	$(PYTEST) tests/e2e/test_[s-z]*.py

hub install kubernetes ray: .venv/ready
	$(PYTEST) tests/$@

# The emulated machine is slow and cannot write here, so it gets patience and compiled files.
cgroup2: .venv/ready
	$(BIN)/python -m compileall -q src
	tests/cgroup2/in_vm.sh env SERVER_TIMEOUT=400 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(PYTEST) -p pytest_timeout --timeout=900 -p no:cacheprovider --color=no tests/cgroup2

# For a machine with an NVIDIA card and no network. docs/gpus.md says how.
gpu:
	PYTHON=$(PYTHON) tests/gpu/run.sh $(WHEELS)

gpu-wheels: TORCH ?= torch numpy
gpu-wheels:
	$(PYTHON) -m pip wheel --quiet --wheel-dir $(WHEELS) . pytest pytest-timeout requests $(TORCH)

# The same install and the same cases, with the card and torch played by tests/support/gpu_stand_ins.
gpu-stand-ins: .venv/ready
	wheels=$$(mktemp -d) && trap 'rm -rf "$$wheels"' EXIT \
		&& $(MAKE) gpu-wheels PYTHON=$(BIN)/python WHEELS=$$wheels TORCH= \
		&& GPU_STAND_INS=1 $(OFFLINE) $(MAKE) gpu PYTHON=$(BIN)/python WHEELS=$$wheels

peers: .venv/ready
	$(BIN)/python -c "from benchmarks import peers; peers.install('torchserve')"
	TORCHSERVE_BIN=$(CURDIR)/benchmarks/.peers/torchserve/bin $(PYTEST) tests/peers

pythons: .venv/ready
	tests/other_pythons.sh 3.10 lowest-direct
	tests/other_pythons.sh 3.13 highest

torchserve: .venv/ready
	cd tests/conformance/torchserve && $(NO_SKIPS) $(PYTEST) --ignore test_builtin_handlers.py

vision: SERVER_BIN := $(VISION)
vision: .venv-vision/ready
	cd tests/conformance/torchserve && $(NO_SKIPS) $(VISION)/pytest -q test_builtin_handlers.py
	$(NO_SKIPS) $(VISION)/pytest -q tests/vision

mms: .venv-toolkits/ready
	cd tests/conformance/mms && $(NO_SKIPS) $(OFFLINE) $(PYTEST)

sagemaker: .venv-toolkits/ready
	$(OFFLINE) $(PYTEST) tests/sagemaker

drills: .venv/ready
	$(OWN_PORTS) $(PYTEST) tests/drills

# MMS has no model versions, so one drill does not apply.
drills-mms: .venv/ready
	DRILL_SERVER=multi-model-server $(OWN_PORTS) $(PYTEST) tests/drills -k 'not test_rollout_under_load'

drills-typed: .venv/ready
	$(OWN_PORTS),typed_drills $(PYTEST) tests/drills

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable . torch==2.13.0 transformers
	touch $@

# torchvision needs a torch of its own, too large for the memory drills.
.venv-vision/ready: pyproject.toml
	$(PYTHON) -m venv .venv-vision
	$(VISION)/pip install --quiet --no-compile --editable . torch==2.14.1 torchvision==0.29.1 \
		captum timm onnx onnxruntime pytest pytest-timeout requests
	touch $@

.venv-toolkits/ready: tests/conformance/mms/install_toolkits.sh | .venv/ready
	sh $< .venv-toolkits $(BIN)/python
	touch $@
