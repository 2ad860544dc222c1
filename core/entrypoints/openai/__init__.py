"""OpenAI's API without HTTP: JSON in, JSON out. The server and `run-batch` share it."""
