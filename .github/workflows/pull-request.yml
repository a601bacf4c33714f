# What each job runs is in ../plan.json5. comment.yml posts the summary.
# A cancel signals only a step's shell, so mlassay takes its place (exec) and can save its results.
name: Pull request

on:
  pull_request:
  push:
    # A maintainer approves a fork's commit for the MI250 by pushing it here.
    branches: ["approved/**"]

permissions:
  contents: read

concurrency:
  group: pull-request-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    name: CPU - Tests
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      MLASSAY_REQUIRE_BROWSER: "1"
      MLASSAY_REQUIRE_MIGRAPHX: "1"
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - name: Install torch without CUDA
        run: |
          .venv/bin/pip install uv==0.13.15
          .venv/bin/uv pip install --torch-backend cpu --constraint constraints.txt torch
      - run: make migraphx
      - run: make --keep-going lint test test-provider
      - run: .ci/lint_workflows

  cpu-models:
    name: CPU - Models
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: exec .venv/bin/mlassay github run cpu-models
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results

  cpu-ops:
    name: CPU - Ops
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: exec .venv/bin/mlassay github run cpu-ops
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results

  gfx90a-compile:
    name: gfx90a - Compile
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: exec .venv/bin/mlassay github run gfx90a-compile
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: bundle
          path: build/bundle/
          if-no-files-found: error
          overwrite: true

  # These run after a red gate too: whether more dispatches cost time is then the question.
  mi250-models:
    name: MI250 - Models
    needs: gfx90a-compile
    if: >-
      !cancelled() && vars.MI250_RUNNER != '' && (github.event_name == 'push'
      || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ fromJSON(vars.MI250_RUNNER || '[]') }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: bundle
          path: build/bundle
      - run: exec .venv/bin/mlassay github run mi250-models --reuse
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results

  mi250-migraphx:
    name: MI250 - MIGraphX
    needs: gfx90a-compile
    if: >-
      !cancelled() && vars.MI250_RUNNER != '' && (github.event_name == 'push'
      || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ fromJSON(vars.MI250_RUNNER || '[]') }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: make onnxruntime-migraphx
      - run: exec .venv/bin/mlassay github run mi250-migraphx --reuse
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results

  mi250-compare:
    name: MI250 - Compare
    needs: gfx90a-compile
    if: >-
      !cancelled() && vars.MI250_RUNNER != '' && (github.event_name == 'push'
      || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ fromJSON(vars.MI250_RUNNER || '[]') }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          ref: ${{ github.event.pull_request.base.sha || github.event.repository.default_branch }}
          path: build/base
      - name: Install the base's compiler
        run: >-
          .venv/bin/pip install --no-deps --constraint build/base/constraints.txt
          --target build/base-iree iree-base-compiler iree-base-runtime
      - run: exec .venv/bin/mlassay github run mi250-compare
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results

  summary:
    # A required check goes by this name alone, so no job of another workflow may have it.
    name: Summary
    needs: [tests, cpu-models, cpu-ops, gfx90a-compile, mi250-models, mi250-migraphx, mi250-compare]
    # Also after a cancel: a required check that is skipped counts as passed.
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
