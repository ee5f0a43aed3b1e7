"""Many runs, and the statistics that turn them into a verdict."""
