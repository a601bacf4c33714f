"""All that knows GitHub Actions.

`plan` lists the checks of each job. `jobs` runs them and leaves their files, from which `judging`
makes the workflow's verdict. `posts` publishes that as a comment or an issue, and `history_branch`
stores the results. `runner`, `log_stream`, `step_summary` and `earlier_outputs` serve any command
that runs in a job.
"""
