# Every target does its own set-up, through tools/with-env.
ENV := tools/with-env
LIB := $(CURDIR)/build/library
RSCRIPT := R_LIBS="$(LIB)" $(ENV) Rscript

.PHONY: test lint test-python test-r check demo bench vignettes install document

test: lint test-python test-r check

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

# `make test-r FILTER=signals` runs the files whose names match.
test-r: install
	NOT_CRAN=true $(RSCRIPT) tools/test.R $(FILTER)

check:
	$(ENV) Rscript tools/check.R

demo: install
	$(RSCRIPT) inst/examples/sunspots.R build/sunspots.png

# `make bench CASES="small images"` runs only those.
bench: install
	$(RSCRIPT) bench/run.R $(CASES)

document:
	$(ENV) Rscript -e 'roxygen2::roxygenise()'
