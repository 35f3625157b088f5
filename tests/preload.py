"""What the fork server imports on behalf of every rank."""

import gc

import hypothesis  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp
import torch.testing._internal.common_distributed  # noqa: F401
from transformers import (  # noqa: F401
    AutoModelForCausalLM,
    DeepseekV3ForCausalLM,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    MixtralForCausalLM,
    Qwen3ForCausalLM,
)

gc.freeze()  # Or each rank's first collection copies every page that it shares.
