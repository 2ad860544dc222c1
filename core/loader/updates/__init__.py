"""New values for a loaded model's tensors, under transformers' names, as changes to its graphs."""
