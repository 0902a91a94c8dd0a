"""What the mode `compile` records: Dynamo's counts, torch's logs, and the graphs and code in its trace."""
