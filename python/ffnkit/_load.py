"""load. Importing this does not import torch."""

import os
from typing import Any

from ffnkit._patch import patch


def load(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: Any = None,
    quantize_x: bool = False,
    **from_pretrained_keywords: Any,
) -> Any:
    """A transformers model that runs on ffnkit, from a name on the Hub, a folder or a .gguf file.

    Quantised layers stay packed. They may be compressed-tensors, GPTQ, AWQ, FP8, gpt-oss's MXFP4, bitsandbytes' NF4 or
    GGUF, and their owners' packages are not needed. Any other kind is refused with a ValueError that names it.

    ``dtype`` is that of the activations and the other weights: by default the checkpoint's, and bfloat16 for GGUF.
    ``quantize_x`` permits rounding the inputs of quantised layers to 8 bits. The other keywords, such as ``device_map``
    or ``gguf_file``, are those of ``from_pretrained``.
    """
    from ffnkit._transformers.loading import load_model

    model, findings = load_model(name_or_path, from_pretrained_keywords | {"dtype": dtype})
    patch(model, quantize_x=quantize_x)
    return (model, findings) if from_pretrained_keywords.get("output_loading_info") else model
