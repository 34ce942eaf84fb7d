"""Settings: `Options` are what the user asked for, and a `RunConfig` is what will run."""
