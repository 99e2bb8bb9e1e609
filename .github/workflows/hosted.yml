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

permissions:
  contents: read

jobs:
  stage:
    name: ${{ inputs.name }}
    runs-on: ubuntu-24.04
    container: ${{ inputs.image }}
    timeout-minutes: 90
    steps:
      - name: Install git, without which the checkout has no commit
        run: |
          apt-get -qq update
          apt-get -qq install --no-install-recommends git ca-certificates
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - if: inputs.name == 'cuda'
        uses: actions/download-artifact@v5
        with:
          pattern: hip-figures
          path: build/hip
          merge-multiple: true
      - name: ${{ inputs.run }}
        env:
          STAGE: ${{ inputs.run }}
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
