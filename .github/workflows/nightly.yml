# What each job runs is in ../plan.json5. Jobs that can write install only pinned packages.
name: Nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly-${{ github.ref }}

env:
  NIGHTLY_WHEELS: ${{ vars.NIGHTLY_WHEELS }}

jobs:
  cpu-suites:
    name: CPU - Suites
    runs-on: ubuntu-24.04
    timeout-minutes: 105
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3]
        shards: [3]
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          compilers: newest
      - run: exec .venv/bin/mlassay github run cpu-suites --shard "$SHARD"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          SHARD: ${{ matrix.shard }}/${{ matrix.shards }}
      - if: failure()
        run: exec .venv/bin/mlassay github triage --budget 900
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results
        with:
          shard: ${{ matrix.shard }}

  cpu-migraphx:
    name: CPU - MIGraphX
    runs-on: ubuntu-24.04
    timeout-minutes: 105
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: make migraphx
      - run: exec .venv/bin/mlassay github run cpu-migraphx
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: failure()
        run: exec .venv/bin/mlassay github triage --budget 900
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results

  cpu-benchmark:
    name: CPU - Benchmark
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          compilers: newest
      - run: exec .venv/bin/mlassay github run cpu-benchmark
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results

  gfx90a-compile:
    name: gfx90a - Compile
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          compilers: newest
      - run: exec .venv/bin/mlassay github run gfx90a-compile
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: failure()
        run: exec .venv/bin/mlassay github triage --budget 900
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results

  mi250-suites:
    name: MI250 - Suites
    if: vars.MI250_RUNNER != ''
    runs-on: ${{ fromJSON(vars.MI250_RUNNER || '[]') }}
    timeout-minutes: 375
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
        shards: [2]
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          compilers: newest
      - run: make onnxruntime-migraphx
      - run: exec .venv/bin/mlassay github run mi250-suites --shard "$SHARD"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          SHARD: ${{ matrix.shard }}/${{ matrix.shards }}
      - if: failure()
        run: exec .venv/bin/mlassay github triage --budget 900
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results
        with:
          shard: ${{ matrix.shard }}

  mi250-benchmark:
    name: MI250 - Benchmark
    if: vars.MI250_RUNNER != ''
    runs-on: ${{ fromJSON(vars.MI250_RUNNER || '[]') }}
    timeout-minutes: 270
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          compilers: newest
      - run: exec .venv/bin/mlassay github run mi250-benchmark
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: ./.github/actions/keep-results

  history:
    name: History
    needs: [cpu-suites, cpu-migraphx, cpu-benchmark, gfx90a-compile, mi250-suites, mi250-benchmark]
    if: >-
      !cancelled() && (github.event_name == 'schedule'
      || github.ref_name == github.event.repository.default_branch)
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write # For the history branch.
    outputs:
      dashboard: ${{ steps.dashboard.outcome }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: results-*
          merge-multiple: true
          # Not among this job's own results, whose artifact would bring stale copies to a re-run.
          path: build/night
      - run: .venv/bin/mlassay github history --results build/night --history build/history
        env:
          GITHUB_TOKEN: ${{ github.token }}
      - if: ${{ !cancelled() }}
        run: exec .venv/bin/mlassay github run history
      - if: always()
        uses: ./.github/actions/keep-results
      - if: ${{ !cancelled() }}
        run: .venv/bin/mlassay history report --history build/history --output build/site/index.html
      - id: dashboard
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: dashboard
          path: build/site/
          if-no-files-found: error
          overwrite: true

  dashboard:
    name: Dashboard
    needs: history
    # An open regression fails the history job, and is when the dashboard matters most.
    if: >-
      !cancelled() && vars.DASHBOARD_ON_PAGES == 'true'
      && needs.history.outputs.dashboard == 'success'
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      id-token: write # Pages asks which workflow deploys.
      pages: write # For the dashboard.
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: dashboard
          path: site
      - uses: actions/upload-pages-artifact@fc324d3547104276b827a68afc52ff2a11cc49c9 # v5.0.0
        with:
          name: pages-${{ github.run_attempt }}
          path: site
      - id: deploy
        uses: actions/deploy-pages@cd2ce8fcbc39b97be8ca5fce6e763baed58fa128 # v5.0.0
        with:
          artifact_name: pages-${{ github.run_attempt }}

  summary:
    name: Nightly summary
    needs:
      - cpu-suites
      - cpu-migraphx
      - cpu-benchmark
      - gfx90a-compile
      - mi250-suites
      - mi250-benchmark
      - history
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
      issues: write # For the tracking issue.
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/summary
        with:
          needs: ${{ toJSON(needs) }}
      # The issue, like the history, is of the default branch only.
      - if: ${{ !cancelled() && needs.history.result != 'skipped' }}
        run: .venv/bin/mlassay github issue
        env:
          GITHUB_TOKEN: ${{ github.token }}
