"""The command line: one module for each command, which parses, calls and prints.

Start at `main`, whose `COMMANDS` names them all. A command's module has `add_arguments` and `run`,
and its docstring is its help. Only `run` differs, since pytest parses its arguments.
"""
