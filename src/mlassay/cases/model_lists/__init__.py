"""Model lists: a spreadsheet whose every row is one test.

    rows      reading the file
    case      a row's model, as a case
    accuracy  the float model's outputs on a row's samples

`config/row_settings.py` puts a row's precision and flags into the config.
"""
