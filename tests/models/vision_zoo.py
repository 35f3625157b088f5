"""Every image-text-to-text type in transformers, tiny, and batches of images for it."""

import copy
from itertools import accumulate

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.models import zoo
from torch_5d.models.hf import lora
from torch_5d.models.hf.shrink import shrink
from torch_5d.models.vision import samples

TYPES = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [22, 22, 20]}
_SECTIONS = {"text_config": {"rope_parameters": _MROPE}}
_BOTH_WAYS = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
_QUANTISER = {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 0}
# What a class's default config leaves unset, or sets so that the model cannot run.
_SETTINGS = {
    **{name: {"vocabulary_map": {"<image>": 90}, "vq_config": _QUANTISER} for name in ("chameleon", "emu3")},
    **{name: {"text_config": {"embed_dim": 32}} for name in ("kosmos-2", "kosmos-2.5")},
    "diffusion_gemma": {"text_config": {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16}},
    "granite4_vision": {
        "downsample_rate": "2/4",
        "vision_config": {"num_attention_heads": 9, "hidden_size": 576},  # It has a head for 64 features.
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [0, 0, 1, 1],
    },
    "gemma4": {"vision_config": {}, "text_config": _BOTH_WAYS},
    "gemma4_unified": {"vision_config": {}},
    "cohere_compass": {"text_config": {"rope_parameters": {"full_attention": _MROPE}}},
    "hunyuan_vl": {"text_config": {"head_dim": 128, "rope_parameters": _MROPE}},
    "qwen4_exp": zoo._SETTINGS["qwen4_exp"],
    "step3p7": {"text_config": {"sliding_window": 512}},
    "glm4v_moe": {"text_config": {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}}},
    "qwen2_5_omni_thinker": _SECTIONS | {"vision_start_token_id": 151652},
    "qwen3_omni_moe_thinker": _SECTIONS | {"vision_start_token_id": 151652},
    **{name: {"image_token_id": 248056} for name in ("minicpm_ocr", "minicpmv4_6", "minicpmv4_7")},
    **dict.fromkeys(("glm46v", "glm4v", "glm_ocr", "glmga", "ernie4_5_vl_moe"), _SECTIONS),
    **dict.fromkeys(("paddleocr_vl", "qwen2_vl", "qwen2_5_vl"), _SECTIONS),
}


def stock(model_type, **settings):
    return AutoConfig.for_model(model_type, **copy.deepcopy(_SETTINGS.get(model_type, {})) | settings)


def config(model_type, blocks=2, **settings):
    return shrink(stock(model_type, **settings), blocks=blocks, tp=2, ep=2)


def build(model_type, **settings):
    """In eval mode, with every weight random."""
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(
        config(model_type, **settings),
        attn_implementation="eager",
        experts_implementation="eager",
        dtype=torch.float32,
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            inputs = weight[0].numel() if weight.ndim > 3 else weight.size(-1) if weight.ndim else 1
            scale = 0.25 if weight.ndim < 2 else max(inputs, 16) ** -0.5
            weight.copy_(torch.randn_like(weight) * scale + (weight.ndim < 2 and "bias" not in name))
    return model.eval()


class Documents:
    """`rows` has, for each row, the number of images in each of its documents. All start with `prefix`."""

    def __init__(self, model, rows, seed=0, prefix=()):
        self.model, self.generator = lora.core(model)[1], torch.Generator().manual_seed(seed)
        self.prefix = list(prefix)
        self.rows = [[self._document(images) for images in row] for row in rows]

    def _words(self):
        count = int(torch.randint(2, 5, (), generator=self.generator))
        return torch.randint(20, 70, (count,), generator=self.generator).tolist()

    def _document(self, images):
        ids, pictures = self.prefix + self._words(), []
        for i in range(images):
            picture = samples.picture(
                self.model, self.generator, (samples.LARGE, samples.SMALL)[(i + len(ids)) % 2]
            )
            assert picture, "The tower takes no form of image that we can make up"
            pictures.append(picture)
            ids += samples.placeholders(self.model.config, picture) + self._words()
        labels = [-100 if i == 0 or x == self.model.config.image_token_id else x for i, x in enumerate(ids)]
        ids, labels = torch.tensor([ids]), torch.tensor([labels])
        text = {"input_ids": ids, "labels": labels, "attention_mask": torch.ones_like(ids)}
        return {**text, **samples.joined(self.model, pictures, ids)}

    def batch(self, rank=0, size=1):
        """A data rank's rows, padded on the right, and with position_ids if they are packed."""
        edges = list(accumulate(map(len, torch.arange(len(self.rows)).tensor_split(size)), initial=0))
        rows = self.rows[edges[rank] : edges[rank + 1]]
        length = 1 + max((sum(x["labels"].numel() for x in row) for row in rows), default=0)
        if not rows:
            return {"input_ids": torch.zeros(0, 1).long()}
        packed, found = any(len(row) > 1 for row in self.rows), {}
        for row in rows:
            row = [x | {"position_ids": x["attention_mask"].cumsum(1) - 1} if packed else x for x in row]
            for key in dict.fromkeys(key for x in row for key in x):
                parts = [x[key] for x in row if key in x]
                if key in ("labels", "attention_mask", "input_ids", "position_ids") or "token_type" in key:
                    x = torch.cat(parts, 1)
                    parts = [F.pad(x, (0, length - x.size(1)), value=-100 * (key == "labels"))]
                found.setdefault(key, []).extend(parts)
        side_by_side = "pixel_values" if "target_sizes" in found else None
        return {key: torch.cat(x, -(key == side_by_side)) for key, x in found.items()}

    def reference(self, model):
        """The loss and the gradients of the model's own forward, on the batch or else on each document."""
        packed = any(len(row) > 1 for row in self.rows)
        total = tokens = 0
        for inputs in [x for row in self.rows for x in row] if packed else [self.batch()]:
            inputs = dict(inputs)
            labels = inputs.pop("labels")[:, 1:]
            logits = model(**inputs, use_cache=False).logits[:, :-1]
            total = total + F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
            tokens += int((labels != -100).sum())
        model.zero_grad()
        (total / tokens).backward()
        grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        model.zero_grad()
        return (total / tokens).detach(), grads
