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
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - name: Make room for the CUDA wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Put micromamba on the PATH, for the software Vulkan driver
        uses: mamba-org/setup-micromamba@v2
      - run: make test
        env:
          PIP_NO_CACHE_DIR: "1"

  # `pipe run` and the engine tests, on the newest and the oldest versions that the dependencies allow.
  versions:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
        resolution: [highest]
        include:
          - { system: ubuntu-latest, resolution: lowest-direct }
    steps:
      - name: Make room for the CUDA wheels
        if: runner.os == 'Linux'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install uv
      - run: uv pip install --system --resolution ${{ matrix.resolution }} --editable .
      - run: uv pip install --system pytest hypothesis jsonschema pyelftools
      - run: pipe run --time-limit 5
      - run: python -m pytest tests/test_engines.py tests/test_gpu_libraries.py tests/test_feeds.py
