"""The keys that the controller adds to an xdist worker's `workerinput`."""

WORKER_SCRATCH_KEY, WORKER_JOURNAL_KEY, WORKER_LIFE_KEY = "gpudebug_scratch", "gpudebug_journal", "gpudebug_life"
