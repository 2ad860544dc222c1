"""Checkpoints that compressed-tensors writes. Its import takes seconds: for slow tests only."""

import copy

import torch

from tests.quantized.formats import reduced


def _observe(module):
    """What llm-compressor's observer of minimums and maximums does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, matrix, second = module.quantization_scheme.weights, module.weight.data, None
    block = args.block_structure or (
        len(matrix) if args.strategy == "tensor" else 1,
        args.group_size if (args.group_size or 0) > 0 else matrix.shape[1],
    )
    if args.strategy == "tensor_group":
        second = module.weight_global_scale.data = generate_gparam(matrix.min(), matrix.max())
    bounds = (reduced(matrix, block, each) for each in (torch.amin, torch.amax))
    found = calculate_qparams(*bounds, args, second)
    for name, values in zip(["weight_scale", "weight_zero_point"], found, strict=True):
        if (target := getattr(module, name, None)) is not None:
            target.data.copy_(values.view(target.shape))


def compress(model, folder, groups, ignore=("lm_head",), form=None):
    """Saves a quantised copy of `model`, and returns the library's expansion of that."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = copy.deepcopy(model)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=[*ignore]))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            _observe(module)
    compressor = ModelCompressor.from_pretrained_model(model, form)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: each for name, each in model.state_dict().items() if name.endswith("weight")}
