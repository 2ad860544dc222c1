"""Core's side of the plugin contract: finding a backend, and agreeing with it what will run."""
