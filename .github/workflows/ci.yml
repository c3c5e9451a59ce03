name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: Python ${{ matrix.python }}, ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # The oldest and the newest that pyproject.toml allows. torch 2.6 stops at Python 3.13.
        include:
          - { python: "3.10", torch: torch==2.6.0 torchvision==0.21.0 }
          - { python: "3.13", torch: torch==2.6.0 torchvision==0.21.0 }
          - { python: "3.11", torch: torch torchvision, lint: true }
          - { python: "3.14", torch: torch torchvision }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Install
        run: |
          python -m venv .venv
          .venv/bin/pip install ${{ matrix.torch }}
      - name: Linters, types and tests
        if: matrix.lint
        run: scripts/test
      - name: Tests
        if: ${{ !matrix.lint }}
        run: scripts/test_in .venv/bin/python
      - name: Benchmarks, short form
        run: .venv/bin/pytest bench -m short

  conda:
    # Its Python is built for old kernels, and lacks os.memfd_create and os.pidfd_open.
    name: conda-forge's Python 3.14 and PyTorch
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - name: Install
        run: >-
          "$CONDA/bin/conda" create --yes --prefix "$RUNNER_TEMP/env"
          --override-channels --channel conda-forge
          python=3.14 pip "pytorch=*=cpu_generic*" torchvision
      - name: Tests
        run: scripts/test_in "$RUNNER_TEMP/env/bin/python"

  gate:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: scripts/setup
      - name: Did ddp_bench's own measuring get slower?
        shell: bash
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          if ! git cat-file -e "$BASE:bench/gate_self.py"; then
            echo "::warning::The base has no bench/gate_self.py, so nothing was compared."
            exit 0
          fi
          .venv/bin/ddp-bench compare bench/gate_self.py:harness --base-ref "$BASE" \
            --margin 10% --format markdown | tee -a "$GITHUB_STEP_SUMMARY"
