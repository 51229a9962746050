"""Runs one solution and its tests under limits. Started by rewards.py, which sends the job on standard input."""

import json
import os
import resource
import sys


def main():
    job = json.load(sys.stdin)
    for name, limit in job["limits"].items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    tests = [compile(test, "test", "exec") for test in job["tests"]]
    run = exec  # kept here, since the solution could replace the built-in
    names = {"__name__": "solution"}
    run(job["code"], names)
    for test in tests:
        run(test, names)
    sys.stdout.flush()
    os.write(job["receipt_fd"], job["receipt"].encode())
    os._exit(0)  # without waiting for threads that the solution left


main()
