"""Chooses trials and reaches a finding. Imports no torch and starts no process."""
