"""Recording allocations on each device, and finding what keeps each tensor alive."""
