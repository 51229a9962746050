"""Runs configs and scripts that were written for other tools.

A *dialect* is one tool's config format. `dialects` recognises and reads a file. The dialect's package has the table of
its options (see `options`), and a `translate` module that turns them into run-file keys, reading them through `reader`
and with the help of `shared`. The result is a `translation`, which `commands` hands to the command line.
"""
