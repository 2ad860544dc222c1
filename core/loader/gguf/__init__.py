"""A GGUF file as the model that transformers had before llama.cpp's converter saw it.

transformers can do this too, but the families and the tokenizers that it gets right depend on its
version, and it holds the whole model in floats. So it only fills in defaults, as for any model.
"""
