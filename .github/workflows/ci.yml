name: CI

on:
  push:
    branches: [main]
  pull_request:
  # A new release of a dependency needs no push to break something.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # SciPy 1.17 is the last for Python 3.11, so these two cover both supported releases.
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: .ci/run

  install:
    name: install on Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.14"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: From the wheel
        run: |
          python -m pip install build
          .ci/wheel "$(command -v python)"
      - name: From a git URL
        working-directory: ${{ runner.temp }}
        run: |
          python -m venv environment
          environment/bin/python -m pip install "git+file://$GITHUB_WORKSPACE"
          environment/bin/python -I "$GITHUB_WORKSPACE/.ci/installed.py"

  versions:
    name: ${{ matrix.name }} versions
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # The `dev` extra pins torch, so each end of its range is asked for by name.
        include:
          - { name: lowest, python: "3.11", resolution: lowest-direct, torch: "torch==2.11.*" }
          - { name: newest, python: "3.x", resolution: highest, torch: "torch>=2.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: |
          python -m pip install uv
          echo "${{ matrix.torch }}" > "$RUNNER_TEMP/overrides.txt"
          uv pip install --system --resolution ${{ matrix.resolution }} \
            --overrides "$RUNNER_TEMP/overrides.txt" --editable '.[dev]'
      - run: python -m pytest -q -n auto
