name: mlassay
description: Runs mlassay's suites against the wheels or the build folder that a job has just made.

inputs:
  wheels:
    description: A folder whose wheels replace the pinned compiler or runtime.
    default: ""
  iree-bin-dir:
    description: A build or install folder of IREE.
    default: ""
  migraphx-root:
    description: A build or install folder of MIGraphX.
    default: ""
  config-files:
    description: Paths, or names of bundled configs, separated by semicolons.
    default: iree_cpu_default
  arguments:
    description: For `mlassay run`. They are split as by a shell, but none runs them.
    default: suites/sdxl -n auto
  hf-token:
    description: A Hugging Face token, for gated weights and a higher rate limit.
    default: ""
  python:
    description: Python 3.11 or later; the one that the wheels were built for.
    default: python3

outputs:
  results-file:
    description: The records, for `mlassay update-xfails` or `mlassay history add`.
    value: ${{ runner.temp }}/mlassay/results.json

runs:
  using: composite
  steps:
    - name: Install mlassay
      run: |
        "$PYTHON" -m venv --clear "$RUNNER_TEMP/mlassay"
        "$RUNNER_TEMP/mlassay/bin/pip" install --constraint "$SOURCE/constraints.txt" "$SOURCE"
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        SOURCE: ${{ github.action_path }}/../../..
    - name: Install the wheels
      if: inputs.wheels != ''
      # Forced, as a build may have the version of the release that is already there.
      run: |
        "$RUNNER_TEMP/mlassay/bin/pip" install --force-reinstall --no-deps "$WHEELS"/*.whl
      shell: bash
      env:
        WHEELS: ${{ inputs.wheels }}
    - name: Run the suites
      run: >-
        exec "$RUNNER_TEMP/mlassay/bin/mlassay" run
        --results-file "$RUNNER_TEMP/mlassay/results.json"
        ${IREE:+"--iree-bin-dir=$IREE"} ${MIGRAPHX:+"--migraphx-root=$MIGRAPHX"}
      shell: bash
      env:
        PYTEST_ADDOPTS: ${{ inputs.arguments }}
        IREE_TEST_CONFIG_FILES: ${{ inputs.config-files }}
        HF_TOKEN: ${{ inputs.hf-token || env.HF_TOKEN }}
        IREE: ${{ inputs.iree-bin-dir }}
        MIGRAPHX: ${{ inputs.migraphx-root }}
