"""Runs engines in child processes, so that the server and `AsyncLLM` never block on a step."""
