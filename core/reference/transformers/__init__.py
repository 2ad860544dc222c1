"""The transformers fallback: its model runs inside `TorchWorker`, on core's paged attention."""
