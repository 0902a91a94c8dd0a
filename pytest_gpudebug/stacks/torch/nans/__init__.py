"""Follows each NaN and Inf from the op that makes it to the check that fails on it.

`watch` sees every op, `flow` says which input each bad value came from, and `ledger` remembers that for each
element. `compiled` does the same for a whole graph. After a failure, `reach` and `inplace` name the cause.
"""
