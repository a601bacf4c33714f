# For a new runner. It ends with the artifacts proposed-lists and proposed-baselines.
name: Bring-up

on:
  workflow_dispatch:
    inputs:
      runner:
        description: The runner's labels, as a JSON list
        default: '["self-hosted", "mi250"]'
        required: true

permissions:
  contents: read

concurrency:
  group: bring-up-${{ inputs.runner }}

jobs:
  # One job, so that everything runs on one machine even if several have the labels.
  mi250-bring-up:
    name: MI250 - Bring-up
    runs-on: ${{ fromJSON(inputs.runner) }}
    timeout-minutes: 1080
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: make onnxruntime-migraphx
      - if: ${{ !cancelled() }}
        run: .venv/bin/mlassay doctor
      - if: ${{ !cancelled() }}
        run: exec .venv/bin/mlassay github run mi250-bring-up
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: proposed-baselines
          path: benchmarks/baselines/
          overwrite: true

  summary:
    name: Bring-up summary
    needs: mi250-bring-up
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/summary
        with:
          needs: ${{ toJSON(needs) }}
