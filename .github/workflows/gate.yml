# For a compiler's own repository to call: see docs/ci.md.
name: Gate

on:
  workflow_call:
    inputs:
      build:
        description: The artifact with the wheels of IREE's compiler and runtime, as they would merge.
        type: string
        required: true
      base:
        description: The artifact with the base's wheels.
        type: string
        required: true
      base-run-id:
        description: The run that holds `base`, if it is not this one.
        type: string
        default: ""
      tests:
        description: For `mlassay run`. They are split as by a shell, but none runs them.
        type: string
        default: suites/sdxl -n auto --config-files iree_cpu_default
      gate:
        description: For `mlassay bench`, likewise.
        type: string
        default: suites/sdxl --full --skip-all-runs --config-files iree_gfx90a_default
      runner:
        description: The runner's labels, as a JSON list.
        type: string
        default: '["ubuntu-24.04"]'
      python-version:
        description: 3.11 or later; the one that the wheels were built for.
        type: string
        default: "3.11"
    secrets:
      HF_TOKEN:
        description: A Hugging Face token, for gated weights and a higher rate limit.
        required: false

permissions: {}

jobs:
  check:
    name: Tests and gate
    runs-on: ${{ fromJSON(inputs.runner) }}
    timeout-minutes: 180
    permissions:
      actions: read # For the base's artifact in another run.
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
      - uses: ./.github/actions/setup
        with:
          python-version: ${{ inputs.python-version }}
      - name: Check out the caller, for its configs and cases
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          path: caller
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: ${{ inputs.build }}
          path: build/wheels/new
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: ${{ inputs.base }}
          path: build/wheels/old
          run-id: ${{ inputs.base-run-id || github.run_id }}
          github-token: ${{ inputs.base-run-id && github.token || '' }}
      - name: Unpack both builds
        # Without the runner's pip settings, which could offer a release in place of the build.
        # Within the caller's checkout, so that the comment's commands name them by relative paths.
        run: |
          mkdir -p caller/build/ci
          for side in new old; do
            .venv/bin/pip install --isolated --no-index --no-deps --pre --find-links "build/wheels/$side" \
              --target "caller/build/ci/$side" iree-base-compiler iree-base-runtime
          done
        env:
          PIP_CONFIG_FILE: /dev/null
      - run: >-
          exec ../.venv/bin/mlassay github check ${PULL_REQUEST:+--reuse}
          --tests="$TESTS --iree-bin-dir=build/ci/new"
          --gate="$GATE --iree-bin-dir=build/ci/new --against-iree-bin-dir=build/ci/old"
        working-directory: caller
        env:
          GATE: ${{ inputs.gate }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          PULL_REQUEST: ${{ github.event.pull_request.number }}
          TESTS: ${{ inputs.tests }}
      - if: always()
        uses: ./.github/actions/keep-verdict
        with:
          folder: caller
      - if: always()
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: mlassay-results
          path: caller/build/ci/results/
          overwrite: true

  # A job of its own, so that the build never runs beside a token that can write.
  # A fork's token cannot: its comment comes from comment.yml.
  comment:
    name: Gate comment
    needs: check
    if: >-
      !cancelled() && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
      pull-requests: write # For the comment.
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: verdict
          merge-multiple: true
          path: build/ci
      - if: ${{ !cancelled() }}
        run: .venv/bin/mlassay github comment --ending "$ENDING"
        env:
          ENDING: ${{ needs.check.result }}
          GITHUB_TOKEN: ${{ github.token }}
