"""The ways in which requests come in: `LLM`, `AsyncLLM`, HTTP and batch files."""
