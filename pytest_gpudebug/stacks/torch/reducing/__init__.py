"""Turns a graph that went wrong into a script that needs only torch.

`capture` saves the graph, as a `transcript` of statements, with its inputs. `excerpts` cuts it as a recipe says,
`scripts` writes that out, and `candidates` runs it. `programs` imports no torch and serves the diagnosis.
"""
