import pytest

from torch_5d.core.errors import suggest, suggest_key
from torch_5d.recipe import unhonoured
from torch_5d.recipe.reader import KEYS


@pytest.mark.parametrize(
    "word,hint",
    [
        ("mpl", "Did you mean 'mlp'?"),
        ("Hiden_size", "Did you mean 'hidden_size'?"),
        ("window_size", "Use one of: mlp, hidden_size."),
    ],
)
def test_only_a_close_word_is_suggested(word, hint):
    assert suggest(word, ["mlp", "hidden_size"]) == hint


@pytest.mark.parametrize(
    "key,hint",
    [
        ("torch_5d.lora_rank", "The keys of [torch_5d] are: "),
        ("training.rounds", "The keys of [training] are: "),
        ("training.epochs", "Did you mean 'torch_5d.epochs'?"),
        ("lora.enable", "The sections are: job, "),
        ("trainig.stepz", "Did you mean 'training.steps'?"),
        ("validaton.steps", "Did you mean 'validation.steps'?"),
        ("seq_length", "The sections are: job, "),
        ("lr", "Did you mean 'optimizer.lr'?"),
    ],
)
def test_only_a_close_key_is_suggested(key, hint):
    assert suggest_key(key, KEYS, unhonoured.KEYS).startswith(hint)
