"""Loading GGUF models, by undoing llama.cpp's conversion of the config, tokenizer and weights.

transformers can do this too, but the families and the tokenizers that it gets right depend on its
version, and it holds the whole model in floats. So it only fills in defaults, as for any model.
"""
