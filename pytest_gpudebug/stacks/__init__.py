"""What we know about each stack. The one place that touches their private names."""
