# Runs scripts of ci/ in a container on a hosted runner, and keeps what they record.
name: Hosted stage

on:
  workflow_call:
    inputs:
      name:
        type: string
        required: true
      run:
        type: string
        required: true
      image:
        type: string
        default: debian:12
      exhaustive:
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  stage:
    name: ${{ inputs.name }}
    runs-on: ubuntu-24.04
    container: ${{ inputs.image }}
    timeout-minutes: 90
    steps:
      # Without git the checkout has no commit. The ci/ scripts install all else, but micromamba.
      - name: Install git
        run: |
          apt-get -qq update
          apt-get -qq install --no-install-recommends git ca-certificates
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - if: contains(fromJSON('["cpu", "hip", "kokkos5"]'), inputs.name)
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - if: inputs.name == 'cuda'
        uses: actions/download-artifact@v5
        with:
          pattern: hip-figures
          path: build/hip
          merge-multiple: true
      - name: ${{ inputs.run }}
        env:
          STAGE: ${{ inputs.run }}
          TILEWISE_EXHAUSTIVE: ${{ inputs.exhaustive && '1' || '' }}
        run: bash -ec "$STAGE"
      - if: inputs.name == 'hip'
        uses: actions/upload-artifact@v4
        with:
          name: hip-figures
          path: build/hip/figures.json
      - uses: actions/upload-artifact@v4
        with:
          name: runs-${{ inputs.name }}
          path: build/runs
          if-no-files-found: ignore
