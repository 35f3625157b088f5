# ruff: noqa: E501  (expected messages stand on one line)
import json

import pytest
from expecttest import assert_expected_inline

from torch_5d.cli import main


def document_of(capfd, *argv):
    assert main(["dry-run", *argv, "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def test_the_text(capfd):
    sizes = [
        "--training.seq_len",
        "4096",
        "--training.global_batch_size",
        "8",
        "--torch_5d.config.num_hidden_layers",
        "2",
    ]
    assert main(["dry-run", "llama3-8b", "--world-size", "8", *sizes]) == 0
    assert_expected_inline(capfd.readouterr().out, """""")


def test_a_torchtitan_recipe_needs_no_assets(tmp_path, capfd):
    (tmp_path / "r.toml").write_text(
        '[model]\nname = "qwen3"\nflavor = "debugmodel_moe"\nhf_assets_path = "./absent"\nconverters = ["float8"]\n'
        "[parallelism]\nexpert_parallel_degree = 16\n[torch_5d.config]\nnum_hidden_layers = 1"
    )
    assert main(["dry-run", str(tmp_path / "r.toml"), "--json"]) == 0
    out, err = capfd.readouterr()
    document = json.loads(out)
    assert (document["world_size"], document["fits"]) == (16, None)
    assert document["collective_bytes"]["all_to_all"] == document["dimension_bytes"]["ep"] > 0
    assert "model.converters" in err


def test_bad_input(capfd):
    for argv in [
        ["llama3-70b", "--world-size", "100"],
        ["llama3-70b", "--world-size", "0"],
        ["llama3-70b", "--rank", "1024"],
        [
            "llama3-8b",
            "--world-size",
            "1048576",
            "--training.global_batch_size",
            "-1",
            "--training.seq_len",
            "2",
        ],
        ["llama3-8b", "--world-size", "1", "--training.global_batch_size", "1024"],
        ["llama3-8b", "--torch_5d.gpu", "h10"],
    ]:
        assert main(["dry-run", *argv]) == 2
    assert_expected_inline(capfd.readouterr().err, """""")


@pytest.mark.slow
def test_llama_3_405b_as_one_of_16384(capfd):
    document = document_of(capfd, "llama3-405b", "--rank", "1024")
    assert (document["parameters"], document["world_size"], document["fits"]) == (
        405_853_388_800,
        16384,
        True,
    )
    # 8 blocks and 16 microbatches, each with 8 collectives of bsh(t-1)/t numbers, and 2 gathers to recompute.
    lines = [x["bytes"] for x in document["collectives"] if x["dimension"] == "tp"]
    assert sum(lines) == 8 * 16 * 10 * (2 * 8192 * 16384 * 7 // 8)


@pytest.mark.slow
def test_deepseek_v3_as_one_of_2048(capfd):
    """With the fewest microbatches that fill DualPipe."""
    document = document_of(capfd, "deepseek-v3", "--rank", "0", "--training.global_batch_size", "4096")
    assert (document["parameters"], document["world_size"], document["fits"]) == (671_026_404_352, 2048, True)
    assert max(document["dimension_bytes"], key=document["dimension_bytes"].get) == "ep"
