"""Runs a test again in a clean process. The one place that starts processes."""
