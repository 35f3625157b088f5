import json

from torch_5d.cli import main


def llama(layers, hidden, heads, kv_heads, ffn, vocabulary):
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": vocabulary,
    }


SMALL = llama(6, 1024, 8, 4, 2816, 32000)
LLAMA_8B = llama(32, 4096, 32, 8, 14336, 128256)
LLAMA_70B = llama(80, 8192, 64, 8, 28672, 128256)
LLAMA_405B = llama(126, 16384, 128, 8, 53248, 128256)
PLAIN = {"pp": 1, "cp": 1, "tp": 1, "ep": 1, "zero": 1, "schedule": "1f1b", "chunks": 1}
PLAIN |= {"micro_batch": 1, "recompute": "none"}


def command(capsys, *words):
    """The exit status, stdout and stderr of `torch-5d plan`."""
    status = main(["plan", *map(str, words)])
    return status, *capsys.readouterr()


def saved(folder, config, name="config.json"):
    (folder / name).write_text(json.dumps(config))
    return folder / name
