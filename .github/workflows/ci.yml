name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      exhaustive:
        description: Check the full product of kernels, types and chips, as a release should
        type: boolean

permissions:
  contents: read

jobs:
  checks:
    strategy:
      fail-fast: false
      matrix:
        stage: [sanitize, kokkos5, package, warp]
    uses: ./.github/workflows/hosted.yml
    with:
      name: ${{ matrix.stage }}
      run: ci/${{ matrix.stage }}
      exhaustive: ${{ inputs.exhaustive == true }}

  cpu:
    uses: ./.github/workflows/hosted.yml
    with:
      name: cpu
      run: ci/test && ci/lint && ci/dashboard test lint bench site
      exhaustive: ${{ inputs.exhaustive == true }}

  # GCC 11, CMake 3.22 and Python 3.10.
  oldest:
    uses: ./.github/workflows/hosted.yml
    with:
      name: oldest
      image: ubuntu:22.04
      run: ci/test

  hip:
    uses: ./.github/workflows/hosted.yml
    with:
      name: hip
      run: ci/hip
      exhaustive: true # The build figures cover every kernel.

  # Compiles every NVIDIA kernel. It follows hip, to record one set of build figures for both.
  cuda:
    needs: hip
    if: ${{ !cancelled() }}
    uses: ./.github/workflows/hosted.yml
    with:
      name: cuda
      image: nvidia/cuda:13.0.1-devel-ubuntu24.04
      run: ci/test && ci/dashboard figures
      exhaustive: true # The build figures include compile times.

  # The repository variable GPU_RUNNERS turns these on, with ["nvidia"] or ["nvidia", "amd"].
  # A fork's pull request never reaches them.
  gpu:
    if: >-
      vars.GPU_RUNNERS != '' &&
      (github.event_name != 'pull_request' ||
      github.event.pull_request.head.repo.full_name == github.repository)
    strategy:
      fail-fast: false
      matrix:
        vendor: ${{ fromJSON(vars.GPU_RUNNERS || '["nvidia"]') }}
    runs-on: [self-hosted, "${{ matrix.vendor }}"]
    timeout-minutes: 90
    env:
      TILEWISE_REQUIRE_GPU: "1"
      TILEWISE_EXHAUSTIVE: ${{ inputs.exhaustive && '1' || '' }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The comparison reads the runs on gh-pages.
          persist-credentials: false
      - if: matrix.vendor == 'nvidia'
        run: ci/test && ci/bench --output build/runs
      - if: matrix.vendor == 'amd'
        run: ci/hip-card --output build/runs
      - run: ci/dashboard compare
      - if: ${{ !cancelled() }} # A regression is published too.
        uses: actions/upload-artifact@v4
        with:
          name: runs-${{ matrix.vendor }}
          path: build/runs
          if-no-files-found: ignore

  # It has no concurrency group, which would cancel waiting jobs and lose their runs.
  publish:
    needs: [cpu, cuda, gpu]
    if: ${{ !cancelled() && github.ref == 'refs/heads/main' && needs.cpu.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          pattern: runs-*
          path: build/runs
          merge-multiple: true
      - run: ci/publish dashboard/results build/runs

  # A push with the workflow's own token may not start a Pages build, so this deploys the branch.
  pages:
    needs: publish
    if: ${{ !cancelled() && needs.publish.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    concurrency: pages
    permissions:
      contents: read
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          ref: gh-pages
          path: build/site
          persist-credentials: false
      - run: ci/reference
      - uses: actions/upload-pages-artifact@v3
        with:
          path: build/site
      - id: deploy
        uses: actions/deploy-pages@v4
