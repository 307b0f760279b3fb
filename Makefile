# Every target does its own set-up, through tools/with-env.
ENV := tools/with-env
LIB := $(CURDIR)/build/library
# `make test-r BACKEND=jax` and the like. `make test` and `make test-all` run both.
BACKEND := tensorflow
export KERAS_BACKEND = $(BACKEND)
SHELL := bash
.SHELLFLAGS := -o pipefail -c
# XLA logs a long false alarm each time that it reads the cache which the tests share.
WITHOUT_ALARMS := 2>&1 | sed '/E[0-9]\{4\} .*cpu_aot_loader.*/{s///;/^$$/d;}'
RSCRIPT := R_LIBS="$(LIB)" $(ENV) Rscript

# Two at a time, the longest first.
PARTS := r-tensorflow r-jax python-tensorflow check $(if $(KERASFLEET_WHEELS),test-conda-jax) \
  python-jax test-oldest-keras
.PHONY: test test-all lint test-python test-r check test-conda-jax test-oldest-keras test-gpu test-large soak demo bench install format document vignettes

# The output ends with the last lines of each part that failed.
test-all: install
	@rm -rf build/logs && mkdir build/logs
	$(MAKE) --jobs=2 --keep-going --output-sync --no-print-directory $(PARTS:%=logged-%) logged-lint \
	  || { tail -v -n 45 build/logs/*; false; }

# Runs a part, and keeps its log only if it fails.
logged-%:
	@$(MAKE) --output-sync=none --assume-old=install $* >build/logs/$* 2>&1; status=$$?; \
	  cat build/logs/$*; test $$status = 0 && rm build/logs/$*

# The sample of `test-all` that the tests' marks choose; see CONTRIBUTING.md.
test:
	KERASFLEET_SAMPLE=true $(MAKE) test-all ON_OLDEST="-m guarantee"

r-%: install
	KERAS_BACKEND=$* NOT_CRAN=true $(RSCRIPT) tools/test.R $(WITHOUT_ALARMS)

python-%:
	KERAS_BACKEND=$* $(ENV) python -m pytest $(WITHOUT_ALARMS)

install:
	@mkdir -p "$(LIB)"
	@$(ENV) R CMD INSTALL --library="$(LIB)" . >build/install.log 2>&1 || { cat build/install.log; false; }
	@$(ENV) python -m compileall -q "$(LIB)/kerasfleet/python" # Hundreds of processes will import it.

lint: install
	$(ENV) ruff check
	$(ENV) ruff format --check
	$(ENV) mypy
	$(RSCRIPT) tools/lint.R

test-python: python-$(BACKEND)

# `make test-r FILTER=recovery` runs the files whose names match.
test-r: install
	NOT_CRAN=true $(RSCRIPT) tools/test.R "$(FILTER)" $(WITHOUT_ALARMS)

check:
	$(ENV) Rscript tools/check.R
	$(ENV) Rscript tools/check-installed.R

# Where KERASFLEET_WHEELS gives the other parts a newer JAX, the guarantees are tested on both.
test-conda-jax: export KERASFLEET_WHEELS =
test-conda-jax: install
	KERAS_BACKEND=jax $(ENV) python -m pytest -m guarantee $(WITHOUT_ALARMS)
	KERAS_BACKEND=jax KERASFLEET_SAMPLE=guarantees NOT_CRAN=true $(RSCRIPT) tools/test.R $(WITHOUT_ALARMS)

test-oldest-keras:
	tools/with-oldest-keras python -m pytest tests/python/program $(ON_OLDEST) \
	  --ignore=tests/python/program/test_rules.py # The rules do not depend on Keras.

test-large:
	$(ENV) python -m pytest -m large

test-gpu:
	tools/test-gpu

# Each seed is a fit that is struck by two or three faults. `make soak SEEDS=7` repeats one.
SEEDS := 1:125
soak:
	KERASFLEET_SOAK="$(SEEDS)" $(MAKE) test-r FILTER=soak

demo: install
	$(RSCRIPT) inst/examples/sunspots.R build/sunspots.png

# `make bench CASES="small images"` runs only those. bench/README.md has the other settings.
bench: install
	$(RSCRIPT) bench/run.R $(CASES)

format:
	$(ENV) ruff format
	$(ENV) air format .

document:
	$(ENV) Rscript -e 'roxygen2::roxygenise()'

# Runs the code of vignettes/*.Rmd.orig, and the benchmarks if they have not been run.
vignettes: install
	@test -d build/bench || $(MAKE) bench
	$(RSCRIPT) tools/render-vignettes.R
