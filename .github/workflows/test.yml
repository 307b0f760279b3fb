name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # A container gives the tests root, for Slurm and for network namespaces.
    container:
      image: condaforge/miniforge3
      options: --privileged --init
    timeout-minutes: 45
    steps:
      - name: Install make and Slurm
        run: |
          apt-get update
          DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
            git make slurmctld slurmd slurm-client munge iproute2
          git config --global --add safe.directory '*'
      - uses: actions/checkout@v4
      # The weekly run finds the releases that break kerasfleet. It has not been run yet.
      - name: Take PyPI's newest release of everything
        if: github.event_name == 'schedule'
        run: |
          tools/with-env python -m pip download --only-binary=:all: --dest /tmp/wheels \
            tensorflow-cpu tf-keras keras jax "numpy<2.6"
          echo KERASFLEET_WHEELS=/tmp/wheels >>"$GITHUB_ENV"
      - run: make test
