"""The path for Trn2 and Trn3: torch-neuronx's own `neuron` device, and `torch.compile`."""
