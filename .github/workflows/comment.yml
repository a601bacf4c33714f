# A fork's run gets a read-only token, so the comment is posted from here. This runs only the
# default branch's code. Of the pull request's run it reads one JSON file, outside the checkout.
name: Comment

on: # zizmor: ignore[dangerous-triggers]
  workflow_run:
    workflows: [Pull request]
    types: [completed]
  # A repository that calls gate.yml calls this on its own `workflow_run`, for its forks.
  workflow_call:

permissions: {}

concurrency:
  group: comment-${{ github.event.workflow_run.head_sha }}

jobs:
  comment:
    name: Comment
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      actions: read # For the other run's artifact.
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
          path: ${{ runner.temp }}/verdict
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - if: ${{ !cancelled() }}
        run: .venv/bin/mlassay github comment --verdict "$RUNNER_TEMP/verdict/verdict.json"
        env:
          GITHUB_TOKEN: ${{ github.token }}
