name: Summary
description: Judges all jobs from their results, and uploads the verdict and any corrected configs.

inputs:
  needs:
    description: The calling job's `needs` context, as JSON.
    required: true

runs:
  using: composite
  steps:
    - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        pattern: results-*
        merge-multiple: true
        path: build/ci/results
    - run: .venv/bin/mlassay github summary --needs "$NEEDS"
      shell: bash
      env:
        NEEDS: ${{ inputs.needs }}
    - if: always()
      uses: ./.github/actions/keep-verdict
