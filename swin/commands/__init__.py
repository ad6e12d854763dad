"""What each command does, from a checked config to its result."""
