"""Takes one case under one config through the stages, and decides the outcome.

Every compile and run in mlassay goes through here, for the cache, the leases and the deadline.
Start at `Target.test`. In the order in which a run uses them:

    options       what the user asked for
    workspace     the run's cache and scratch folders
    preflight     refuses a bad config or an unfit machine before any test
    target        one config: skips, retries and the record
    stages        one attempt: prepare, compile, run, compare
    verification  what a match must rest on to count as verified
    goldens       the limits on dispatches, size and time that a test carries
    accuracy      agreement with the float model, on the samples of a model list
    run_key       a digest of all that a run depends on
    reuse         which stored results may stand for a run with the same key
    devices       the leases that an attempt takes
    outcomes      the table that turns a result and the lists into an outcome
    next_step     the triage command that a red record suggests
"""
