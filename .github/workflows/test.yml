name: test

on:
  push:
    branches: [main]
  pull_request:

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
      - run: make test
