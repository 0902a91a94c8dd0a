"""Sandboxes, which keep a trial from changing the user's files or reaching a service that it did not start.

`manager` and `selection` run in pytest's process. `confinement` and the rest run in the trial and its subreaper.
"""
