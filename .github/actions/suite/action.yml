name: mlassay
description: Runs mlassay's suites on what a job has just built, and with a base, the gate.

inputs:
  wheels:
    description: A folder whose wheels replace the pinned compiler or runtime.
    default: ""
  iree-bin-dir:
    description: A build or install folder of IREE.
    default: ""
  migraphx-root:
    description: A build or install folder of MIGraphX. `config-files` must name a config for it.
    default: ""
  base-wheels:
    description: A folder with the wheels of the base's IREE, for the gate.
    default: ""
  base-iree-bin-dir:
    description: The base's build or install folder of IREE, in place of `base-wheels`.
    default: ""
  base-migraphx-root:
    description: The base's build or install folder of MIGraphX, for the gate.
    default: ""
  config-files:
    description: Paths, or names of bundled configs, separated by semicolons.
    default: iree_cpu_default
  arguments:
    description: For `mlassay run`. They are split as by a shell, but none runs them.
    default: suites/sdxl -n auto
  gate-arguments:
    description: For `mlassay bench`, which runs if there is a base. They are split by xargs.
    default: suites/sdxl --skip-all-runs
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
    - name: Unpack the base's wheels
      if: inputs.base-wheels != ''
      run: |
        "$RUNNER_TEMP/mlassay/bin/pip" install --no-deps --target "$RUNNER_TEMP/mlassay/base" "$WHEELS"/*.whl
      shell: bash
      env:
        WHEELS: ${{ inputs.base-wheels }}
    # The gate comes first, since the cost of a compile from the cache is not judged.
    - name: Run the gate
      id: gate
      if: inputs.base-wheels != '' || inputs.base-iree-bin-dir != '' || inputs.base-migraphx-root != ''
      run: |
        xargs -r printf '%s\0' <<<"$ARGUMENTS" >"$RUNNER_TEMP/mlassay/arguments"
        mapfile -d '' arguments <"$RUNNER_TEMP/mlassay/arguments"
        OLD_IREE=${OLD_IREE:-${OLD_WHEELS:+$RUNNER_TEMP/mlassay/base}}
        exec "$RUNNER_TEMP/mlassay/bin/mlassay" bench "${arguments[@]}" \
          ${IREE:+"--iree-bin-dir=$IREE"} ${OLD_IREE:+"--against-iree-bin-dir=$OLD_IREE"} \
          ${MIGRAPHX:+"--migraphx-root=$MIGRAPHX"} ${OLD_MIGRAPHX:+"--against-migraphx-root=$OLD_MIGRAPHX"}
      shell: bash
      env:
        ARGUMENTS: ${{ inputs.gate-arguments }}
        IREE_TEST_CONFIG_FILES: ${{ inputs.config-files }}
        HF_TOKEN: ${{ inputs.hf-token || env.HF_TOKEN }}
        IREE: ${{ inputs.iree-bin-dir }}
        MIGRAPHX: ${{ inputs.migraphx-root }}
        OLD_IREE: ${{ inputs.base-iree-bin-dir }}
        OLD_MIGRAPHX: ${{ inputs.base-migraphx-root }}
        OLD_WHEELS: ${{ inputs.base-wheels }}
    - name: Run the suites
      if: success() || (!cancelled() && steps.gate.outcome == 'failure')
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
