name: Tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install torch without CUDA, which is several gigabytes smaller
        run: |
          python -m venv .venv
          .venv/bin/pip install -c constraints.txt torch --no-deps --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
