name: Set up
description: Makes .venv in the checkout, with mlassay and its compilers.

inputs:
  compilers:
    description: "`pinned` for those in constraints.txt, or `newest`, also from $NIGHTLY_WHEELS."
    default: pinned
  python-version:
    description: 3.11 or later.
    default: "3.11"

runs:
  using: composite
  steps:
    - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
      with:
        python-version: ${{ inputs.python-version }}
    - run: make .venv/run.stamp
      shell: bash
    - if: inputs.compilers == 'newest'
      run: .venv/bin/pip install --upgrade --pre iree-base-compiler iree-base-runtime onnxruntime
      shell: bash
      env:
        PIP_FIND_LINKS: ${{ env.NIGHTLY_WHEELS }}
