"""Crashes and hangs. A `Post` inside the tests' process keeps its `Journal`, and a `Sentry` outside reads it."""
