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
    lines = capfd.readouterr().out.splitlines()
    assert_expected_inline(
        "\n".join(line for line in lines if not line.endswith(" B")),
        """\
1,486,901,248 parameters on 8 ranks: dp=8, zero=3, microbatches=1, recompute=selective

Rank 0 peaks at 7.49 GiB, which fits the 77 GiB usable on H100
  weights                             0.69
  optimizer state                     1.38
  gradients                           2.20
  weights as computed with            0.00
  ZeRO's buffers                      2.36
  activations and temporaries         0.85

Sent in a step    over               ranks     calls         bytes
  reduce_scatter  dp                     8         4      4.85 GiB
  all_gather      dp                     8         6      3.13 GiB""",
    )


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
        [
            "llama3-70b",
            "--world-size",
            "64",
            "--training.global_batch_size",
            "1024",
            "--parallelism.pipeline_parallel_schedule",
            "gpipe",
        ],
        ["llama3-8b", "--torch_5d.gpu", "h10"],
    ]:
        assert main(["dry-run", *argv]) == 2
    assert_expected_inline(
        capfd.readouterr().err,
        """\
error: The recipe needs a multiple of pp x dp_replicate x cp x tp = 8 x 1 x 1 x 8 = 64 ranks, and the run has 100. Start 128 (--world-size 128), or change [parallelism].
error: --world-size must be at least 1, not 0.
error: There is no rank 1024 in a world of 1024. Use 0 to 1023.
error: A dry run takes at most 131,072 ranks, not 1,048,576.
error: 1,024 microbatches make 10,240 passes through a block on each rank, and under this schedule a dry run takes at most 8,192. Use a smaller batch, or more ranks.
error: There is no GPU or hardware file 'h10'. Did you mean 'h100'?
""",
    )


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
    """A middle rank, with the fewest microbatches that fill DualPipe."""
    document = document_of(capfd, "deepseek-v3", "--rank", "896", "--training.global_batch_size", "4096")
    mtp = 11_610_067_968  # a block with experts, its projection and three norms
    assert (document["parameters"], document["world_size"]) == (671_026_404_352 + mtp, 2048)
    assert document["fits"] and not document["memory_warnings"]
    assert document["mesh"]["tp"] == 1 and document["memory_gib"] > 60
    assert max(document["dimension_bytes"], key=document["dimension_bytes"].get) == "ep"


def test_a_rank_that_barely_fits_is_warned_of_fragmentation(tmp_path, capfd):
    (tmp_path / "small.toml").write_text('base = "h100"\nmemory_gib = 10.6')
    sizes = ["--training.seq_len=4096", "--training.global_batch_size=8", "--world-size=8"]
    sizes += ["--torch_5d.config.num_hidden_layers=2", f"--torch_5d.gpu={tmp_path / 'small.toml'}"]
    assert main(["dry-run", "llama3-8b", *sizes]) == 0
    assert "fills 7.5 of 7.6 GiB, so fragmentation" in capfd.readouterr().out
