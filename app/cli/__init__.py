"""The command line, with one module for each resource.

Commands import their dependencies when they run, so that `--help` loads no heavy library.
`main.COMMANDS` names the commands. A command's docstring is its help text, and its parameter names
are its argument and option names, unless an `Option` declares another.
"""
