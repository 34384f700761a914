# `make test-ranges` runs the tests at both ends of every version range in pyproject.toml, on conda-forge's Pythons.
# It needs micromamba, mamba or conda, and downloads several GB.
CONDA ?= micromamba
# Ray often has no build for the newest Python, so the two are tested apart.
RAY_PYTHON := 3.14

floor = $(shell sed -n 's/.*"$(1)>=\([0-9.]*\)".*/\1/p' pyproject.toml)
PYTHON_FLOOR := $(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
create = rm -rf $(@D) && $(CONDA) create -q -y -p $(CURDIR)/$(@D) --override-channels -c conda-forge uv
install = $(@D)/bin/uv pip install -q --python $(@D)/bin/python
TEST_TOOLS := pytest pytest-timeout pytest-xdist build markdown-it-py mypy

# uv installs no bytecode, so without this every process would compile torch again.
test-lowest test-highest test-newest-python: export PYTHONDONTWRITEBYTECODE =

.PHONY: test-ranges test-lowest test-highest test-newest-python

test-ranges: test-lowest test-highest test-newest-python

test-lowest test-highest: test-%: .envs/%/.installed
	.envs/$*/bin/python -m tests.versions $*
	.envs/$*/bin/pytest -n 2 $(ARGS)

test-newest-python: .envs/newest-python/.installed
	.envs/newest-python/bin/python -m tests.versions highest
	.envs/newest-python/bin/pytest -n 2 tests/client tests/columns tests/dropin tests/loader tests/service $(ARGS)

# conda-forge has a small CPU build of the oldest torch. Its optree, which torch can do without, cannot be loaded after
# a wheel from PyPI has loaded the system's older libstdc++.
.envs/lowest/.installed: pyproject.toml dropin/pyproject.toml
	$(create) python=$(PYTHON_FLOOR) pytorch-cpu==$(call floor,torch) numpy==$(call floor,numpy)
	$(install) --resolution lowest-direct -e '.[ray,hf,export,plot]' -e ./dropin
	$(install) $(TEST_TOOLS)
	$(@D)/bin/uv pip uninstall -q --python $(@D)/bin/python optree
	touch $@

.envs/highest/.installed: pyproject.toml dropin/pyproject.toml
	$(create) python=$(RAY_PYTHON)
	$(install) -e '.[ray,hf,export,plot]' -e ./dropin $(TEST_TOOLS)
	touch $@

.envs/newest-python/.installed: pyproject.toml dropin/pyproject.toml
	$(create) python
	$(install) -e . -e ./dropin $(TEST_TOOLS)
	touch $@
