# Every target does its own set-up, through tools/with-env.
ENV := tools/with-env
LIB := $(CURDIR)/build/library
# `make test-r BACKEND=jax` and the like. `make test` runs both.
BACKEND := tensorflow
export KERAS_BACKEND = $(BACKEND)
RSCRIPT := R_LIBS="$(LIB)" $(ENV) Rscript

.PHONY: test lint test-python test-r check test-oldest-keras test-gpu soak demo bench install format document vignettes

# testthat takes longest, so the rest runs beside it.
test: lint
	$(MAKE) --jobs=2 --assume-old=install test-r test-python check

install:
	@mkdir -p "$(LIB)"
	@$(ENV) R CMD INSTALL --library="$(LIB)" . >build/install.log 2>&1 || { cat build/install.log; false; }

lint: install
	$(ENV) ruff check
	$(ENV) ruff format --check
	$(ENV) mypy
	$(RSCRIPT) tools/lint.R

test-python:
	$(ENV) python -m pytest

# `make test-r FILTER=recovery` runs the files whose names match.
test-r: install
	NOT_CRAN=true $(RSCRIPT) tools/test.R "$(FILTER)"

check:
	$(ENV) Rscript tools/check.R
	$(ENV) Rscript tools/check-installed.R

test-oldest-keras:
	tools/with-oldest-keras python -m pytest tests/python/program

test-gpu:
	tools/test-gpu

# Each seed is a fit that is struck by two or three faults. `make soak SEEDS=7` repeats one.
SEEDS := 1:125
soak:
	KERASFLEET_SOAK="$(SEEDS)" $(MAKE) test-r FILTER=soak

demo: install
	$(RSCRIPT) inst/examples/sunspots.R build/sunspots.png

# `make bench CASES="small images"` runs only those.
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
