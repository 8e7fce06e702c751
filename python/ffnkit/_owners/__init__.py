"""How each tool that owns a format stores a quantised layer. Nothing here imports those tools, or transformers.

A reader is made from a checkpoint's `quantization_config`, and turns the tensors of one layer into a `Quantized`.
Whatever it cannot show that it reads rightly, it refuses with a ValueError.
"""
