name: Keep results
description: Uploads what `mlassay github run` left, for the summary.

inputs:
  shard:
    description: Tells the jobs of a matrix apart.
    default: all

runs:
  using: composite
  steps:
    - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: results-${{ github.job }}-${{ inputs.shard }}
        path: build/ci/results/
        overwrite: true
