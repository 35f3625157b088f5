"""What a shrunk config says of images: a tower of a few layers, for pictures of a few patches."""

import re
from typing import Any

PATCH, SIDE = 4, 4  # pixels along a patch, and patches along a picture
_DEPTH = 3
_TEXT_WIDTH = r"out_hidden_size|text_hidden_size|adapter_out_dim"
_LIMITS = {
    r"depth": _DEPTH,
    r"insert_layer_id": 0,
    r"num_position_embeddings|num_patches|num_image_tokens": SIDE**2,
    r"pos_emb_(height|width)|posemb_grid_size|position_embedding_size": 2 * SIDE,
    r"(projector|projection|merged|alignment)_\w*(size|dim)|mlp_dim|output_channels": 48,
    r"mm_embed_dim|output_proj_dims": 12,
    r"mm_tokens_per_image|resampler_n_latents": 4,
    r"resampler_(depth|n_heads)|scale_factor|pooling_kernel_size": 2,
}


def fit(small: dict[str, Any], large: dict[str, Any]) -> None:
    """Changes `small`, in which the rules for text have already made the tower narrow."""
    tower, text = small.get("vision_config"), small.get("text_config")
    if not (isinstance(tower, dict) and isinstance(text, dict)):
        return
    if "patch_size" not in tower or "hidden_size" not in text:
        return
    width, own = text["hidden_size"], large["vision_config"]
    adapter = small.get("adapter_config") or {}
    for values in (small, tower, adapter, small.get("perceiver_config") or {}):
        for key, value in values.items():
            if type(value) is int:
                limit = next((x for pattern, x in _LIMITS.items() if re.fullmatch(pattern, key)), value)
                values[key] = width if re.fullmatch(_TEXT_WIDTH, key) else min(value, limit)
    layers = tower.get("depth") or tower.get("num_hidden_layers") or 1
    merge = tower.get("spatial_merge_size") or 1
    sizes = {
        "patch_size": PATCH,
        "image_size": PATCH * SIDE,
        "embed_dim": 32,
        "projection_dim": width,
        "window_size": PATCH * merge * 2 if "spatial_merge_size" in tower else 2,
    }
    for values in (small, tower):
        for key in (key for key in sizes if values.get(key)):
            values[key] = [sizes[key]] * 2 if isinstance(values[key], list | tuple) else sizes[key]
    for key in (key for key in tower if key.endswith("indexes") and tower[key]):
        tower[key] = list(range(layers))[-min(2, len(tower[key])) :] if "deep" in key else [layers - 1]
    for values, last in ((small, layers), (adapter, layers - 1)):  # Molmo does not count the embeddings.
        if chosen := values.get("vision_feature_layer"):
            kept = [max(min(x, last), -layers) for x in (chosen if isinstance(chosen, list) else [chosen])]
            values["vision_feature_layer"] = kept if isinstance(chosen, list) else kept[0]
    sound = small.get("audio_config") or {}
    sound |= {key: width for key in sound if re.fullmatch(_TEXT_WIDTH, key)}
    if small.get("image_grid_pinpoints"):
        small["image_grid_pinpoints"] = [
            [PATCH * SIDE * n for n in tiles] for tiles in ((1, 1), (1, 2), (2, 1))
        ]
    if "projector_patch_to_query_dict" in small:
        small |= {"projector_patch_to_query_dict": {SIDE**2: 4}, "max_value_projector_patch_to_query_dict": 4}
    if "vision_output_dim" in tower:  # Llama 4 joins four patches, and its MLP takes `intermediate_size`.
        tower |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 48)
        tower["intermediate_size"] = 4 * tower["hidden_size"]
    if "merged_hidden_size" in small:
        small["merged_hidden_size"] = width * merge**2
    if "merge_size" in tower and "out_hidden_size" in small:  # the tower's own output, here
        small["out_hidden_size"] = tower["hidden_size"] * tower["merge_size"] ** 2
    if large.get("projection_hidden_size", 0) == own.get("hidden_size"):
        small["projection_hidden_size"] = tower["hidden_size"]
    # Placeholders stay apart from each other, and from the tokens that a batch of text draws.
    tokens = [
        key for key, x in large.items() if re.search(r"(?<!pad)_token_(id|index)$", key) and type(x) is int
    ]
    moved = sorted(key for key in tokens if large[key] >= text["vocab_size"])
    small |= {key: text["vocab_size"] - 1 - i for i, key in enumerate(moved)}
