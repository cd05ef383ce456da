"""The command line.

`main` registers the commands, which are grouped by who types them: `operators`, `owners`, `data`,
`observers` and `devnet`. They share `options`, and those that start a node share `node_options`.
A command imports what is slow only once it runs, so that `--help` answers at once.
"""
