"""What quantizing to int8 costs a model, and which of its nodes cause that: `mlassay sensitivity`.

Start at `Study` in `study.py`. `findings.py` holds its results, which are also the JSON output.
"""
