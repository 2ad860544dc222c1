"""A model as it is published: its files, its configs, its tokenizer and its chat template."""
