name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            ~/.cargo/build
          key: cargo-${{ hashFiles('Cargo.lock', '**/Cargo.toml') }}
      - run: .ci/run

  simulated-cuda:
    runs-on: ubuntu-24.04
    # For Debian's LLVM 22.
    container: rust:1.95-bookworm
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        compiler: [llvm, nvrtc]
    steps:
      - uses: actions/checkout@v4
      - run: scripts/install-packages python3-venv
      - uses: actions/cache@v4
        with:
          path: |
            /usr/local/cargo/registry
            /usr/local/cargo/build
            ~/.cache/burn-amp
          key: cargo-${{ matrix.compiler }}-${{ hashFiles('Cargo.lock', '**/Cargo.toml') }}
      - if: matrix.compiler == 'llvm'
        run: scripts/simulate-cuda test && scripts/simulate-cuda --tf32 test && scripts/check-cuda --llvm
      - if: matrix.compiler == 'nvrtc'
        run: scripts/simulate-cuda --nvrtc test
