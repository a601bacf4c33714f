"""Cases: a model with its inputs and reference outputs, and the formats in which they are stored.

`case` has what every format produces. `walk.find_cases` offers each folder to each format:
`case_json` is mlassay's own, and `flag_files` and `iree_ci` read the files of IREE's test suites.
`builder` writes a case.
"""
