"""Model loading: Hub downloads, configs, tokenizers and chat templates. Start at `load.py`.

Weight loading is in `core.weights`.
"""
