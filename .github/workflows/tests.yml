name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    name: Linux x86-64, with lint, docs and PyTorch 2.6
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # PyPI's PyTorch brings several gigabytes of CUDA libraries, which this step need not keep twice.
      - run: bash .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"

  others:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Linux Arm, runner: ubuntu-24.04-arm }
          - { name: Windows, runner: windows-2025 }
          - { name: macOS on Apple Silicon, runner: macos-15 }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --no-cache-dir -c constraints.txt -e ".[torch,mlx,onnx,simplify,examples,dev]"
      - run: python -m sparse3d
      - run: python -m pytest -n auto --dist worksteal
        env:
          OMP_WAIT_POLICY: passive
