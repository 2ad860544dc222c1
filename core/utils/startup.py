"""The line that each command prints once its model has loaded."""


def startup_line(model: str, device: str, dtype: str, max_model_len: int, cache_tokens: int) -> str:
    return (
        f"Loaded {model} on {device}: {dtype}, context of {max_model_len:,} tokens, "
        f"KV cache of {cache_tokens:,} tokens"
    )
