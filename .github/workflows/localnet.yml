name: Real chain

on:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1"
  pull_request:
    paths:
      - .github/workflows/localnet.yml
      - constraints.txt
      - protocol/clients/chain/**
      - tests/soak/test_localnet.py

permissions:
  contents: read

jobs:
  localnet:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    services:
      subtensor:
        image: ghcr.io/raofoundation/subtensor-localnet:main
        ports: ["9944:9944"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Install
        run: |
          pip install -c constraints.txt torch --no-deps --index-url https://download.pytorch.org/whl/cpu
          pip install -c constraints.txt -e ".[dev]"
      - name: Test against the real runtime
        env:
          LOCALNET_URL: ws://127.0.0.1:9944
        run: pytest -m soak tests/soak/test_localnet.py
