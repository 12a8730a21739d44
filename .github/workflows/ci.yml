name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    runs-on: ubuntu-latest
    container:
      image: python:3.11-bookworm # .ci/run installs Debian's Chromium, as root
      options: --init --shm-size=2g # the tests end processes, and vLLM needs shared memory
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # .ci/run looks at what the commit changed
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # two copies of torch fill most of a runner's disk
