"""Model loading: Hub downloads, configs, tokenizers and chat templates. Start at `model_info.py`.

Weight loading is in `core.weights`.
"""
