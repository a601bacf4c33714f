"""How the bundled cases are made, for `mlassay export`. Running a case imports none of this.

`quantization.py`, `models.py` and `sdxl/remake.py` each make one suite: start at their
`remake_cases`. `selection.py` finds the cases that a user names.
"""
