"""The pieces that messages and reports are made of, for any layer above `records`.

`wording` formats numbers and describes records in plain text. `markdown` escapes text for GitHub,
and holds `Table`, which builds every table for Markdown and for the terminal.
`kernels` tabulates the kernels of compiled programs.
"""
