# On a tag, builds the release and keeps it as an artifact of the run. Publishing it is done by hand.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-24.04
    # The oldest system that the wheel serves, with a toolkit that has machine code for Blackwell.
    container: nvidia/cuda:12.9.1-devel-ubuntu22.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: The tag names the version
        run: grep -F "project(tilewise VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - run: ci/release dist -DTILEWISE_CUDA=ON -DTILEWISE_KOKKOS=ON
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: dist
