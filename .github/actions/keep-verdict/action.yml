name: Keep verdict
description: Uploads the verdict, for the comment, and any corrected configs.

inputs:
  folder:
    description: Where the summary was made.
    default: .

runs:
  using: composite
  steps:
    - if: always()
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: verdict
        path: ${{ inputs.folder }}/build/ci/verdict.json
        overwrite: true
    - if: always()
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: proposed-lists
        path: ${{ inputs.folder }}/build/ci/proposed/
        if-no-files-found: ignore
        overwrite: true
