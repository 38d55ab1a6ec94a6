name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.dialect }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - dialect: Relax
            python: "3.11"
            targets: lint package test official gate
          - dialect: Relax
            python: "3.10"
            targets: test
          - dialect: Relay
            python: "3.11"
            targets: test-relay relay-baseline gate
          - dialect: Both, for CUDA and with TVM's kernels
            python: "3.11"
            targets: cuda relay-cuda tvm-kernels gate
            nvcc: true
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the last release writes files for the tests
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: sudo apt-get update -qq && sudo apt-get install -qq --yes gcc-aarch64-linux-gnu qemu-user patchelf
      - if: matrix.nvcc
        run: |
          pip install --target="$RUNNER_TEMP/cuda" "cuda-toolkit[nvcc,cudart,cccl]==13.0.*"
          echo "NVCC=$RUNNER_TEMP/cuda/nvidia/cu13/bin/nvcc" >> "$GITHUB_ENV"
      - run: make JOBS="$(nproc)" ${{ matrix.targets }}
        env:
          RELAY_TEST_ALL_TOOLS: "1"

  cross:
    name: Other targets, under emulators
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # Ubuntu has Chromium only as a snap
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: git config --system --add safe.directory "$PWD" && bash .ci/tools
      - run: make JOBS="$(nproc)" test cross gate
        env:
          HOME: /root # Wine refuses a home that is another user's
          RELAY_TEST_ALL_TOOLS: "1"

  package:
    name: The package on ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: python -m pip install --constraint .ci/constraints.txt .
      - run: python "${{ github.workspace }}/tests/platforms/in_python.py"
        working-directory: ${{ runner.temp }}
