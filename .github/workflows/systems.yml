# The quick tests and the doctor on each system. `.ci/run` has the rest, which needs Linux.
name: systems
on: [push, pull_request]
permissions:
  contents: read
jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -e ".[test]"
      - run: python -m nbmem doctor
      - if: ${{ !cancelled() }}
        run: python -m pytest -m "not slow" -n 2
        env:
          PYTHONUTF8: "1" # The tests read the manual and the notebooks, which are UTF-8.
