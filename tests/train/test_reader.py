# ruff: noqa: E501  (expected messages stand on one line)
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

from torch_5d import PlanError
from torch_5d.recipe import unhonoured
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import LRScheduler, Profiling, Torch5D
from torch_5d.recipe.layout import lay_out
from torch_5d.recipe.reader import KEYS, read_recipe, shipped
from torch_5d.train.profiling import action_at
from torch_5d.train.schedules import rate_factor, rows_at

ROOT = Path(__file__).parents[2]


@pytest.fixture
def read(tmp_path):
    def read(text, overrides=None):
        (tmp_path / "recipe.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_recipe(str(tmp_path / "recipe.toml"), overrides or {})

    return read


def refusal(call, *args):
    with pytest.raises((InputError, PlanError)) as caught:
        call(*args)
    return str(caught.value)


def test_every_file_in_recipes_is_shipped_with_honoured_keys_only():
    assert sorted(shipped()) == sorted(path.stem for path in (ROOT / "recipes").glob("*.toml"))
    for name in shipped():
        assert read_recipe(name, {})[1] == {}


def test_every_key_is_in_the_manual():
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("recipes", "datasets", "cluster"))
    assert [key for key in KEYS if f"`{key}`" not in manual] == []


def test_a_bom_crlf_and_letter_case_change_nothing(read):
    clean = '[activation_checkpoint]\nmode = "full"\n[optimizer]\nname = "Adam"\n'
    saved = "\ufeff" + clean.replace("\n", "\r\n").replace("full", "Full").replace("Adam", "adam")
    assert read(saved) == read(clean)
    assert read(saved)[0].activation_checkpoint.mode == "full"


def test_overrides_take_the_type_of_their_key(read):
    recipe, _ = read(
        "[training]\nsteps = 5\nseq_len = 7\n[torch_5d.config.rope_parameters]\nrope_type = 'default'",
        {
            "training.steps": "1e3",
            "training.dataset_path": "2024",
            "lr_scheduler.decay_ratio": ".5",
            "validation.enable": "True",
            "torch_5d.stage_layers": "3,0",
            "compile.components": '["loss"]',
            "torch_5d.config.rope_parameters.rope_theta": "5e5",
        },
    )
    assert (recipe.training.steps, recipe.training.seq_len, recipe.training.dataset_path) == (1000, 7, "2024")
    assert (recipe.lr_scheduler.decay_ratio, recipe.validation.enable) == (0.5, True)
    assert (recipe.torch_5d.stage_layers, recipe.compile.components) == ((3, 0), ("loss",))
    assert recipe.torch_5d.config == {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}


def test_wrong_recipes(read, tmp_path):
    wrong = [
        "[training]\nseqlen = 4",
        "[trainig]\nsteps = 4",
        "[training]\nlr = 0.1",
        "[training]\nsteps = '4'",
        "[training]\nsteps = true",
        "[training]\nsteps = 0",
        "[training.steps]\nx = 1",
        "[training]\nglobal_batch_size = -2",
        "[optimizer]\nlr = nan",
        "[optimizer]\nlr = inf",
        "[lr_scheduler]\ndecay_type = 'cosin'",
        "[torch_5d]\nstage_layers = 2",
        "[torch_5d]\nconfig = 'gpt2'",
        "[training]\nsteps 4",
        "[job]".encode("utf-16"),
        "#" * 2**21,
    ]
    assert_expected_inline(
        "\n".join(refusal(read, text) for text in wrong).replace(f"{tmp_path}/", ""),
        """\
Unknown key 'training.seqlen'. Did you mean 'training.seq_len'?
Unknown key 'trainig.steps'. Did you mean 'training.steps'?
Unknown key 'training.lr'. Did you mean 'optimizer.lr'?
training.steps must be a whole number, not "4".
training.steps must be a whole number, not true.
training.steps must be from 1 to 2147483648, not 0.
training.steps must be a whole number, not {"x": 1}.
training.global_batch_size must be from 1 to 2147483648, or -1, not -2.
optimizer.lr must be finite and at least 0, not nan.
optimizer.lr must be finite and at least 0, not inf.
lr_scheduler.decay_type cannot be 'cosin'. Did you mean 'cosine'?
torch_5d.stage_layers must be a list, not 2.
torch_5d.config is a table. Set its keys one by one, as torch_5d.config.hidden_size.
recipe.toml cannot be read as TOML: Expected '=' after a key in a key/value pair (at line 2, column 7).
recipe.toml is not UTF-8. Save it as UTF-8.
recipe.toml has 2,097,152 bytes, and a recipe has at most 1,048,576.""",
    )


def test_a_torchtitan_key_is_set_aside_and_refused_if_it_decides_the_result(read):
    _, left = read(
        "[model]\nconverters = []\n[quantize.linear.float8]\nemulate = true",
        {"fault_tolerance.no_enable": "true"},
    )
    assert list(left) == ["model.converters", "quantize.linear.float8.emulate", "fault_tolerance.enable"]
    unhonoured.refuse_decisive(left)
    assert "model.converters" in refusal(
        unhonoured.refuse_decisive, read("[model]\nconverters = ['float8']")[1]
    )
    _, left = read("[metrics]\nsave_for_all_ranks = true", {"fault_tolerance.enable": "true"})
    assert "fault_tolerance.enable" in refusal(unhonoured.refuse_decisive, left)
    assert_expected_inline(
        "\n".join(unhonoured.warnings(left)),
        """\
These torchtitan keys have no effect here: metrics.save_for_all_ranks.
fault_tolerance.enable = 'true' asks for TorchFT, which torch-5d train does not offer. It is left out.""",
    )


def test_no_switches_a_key_off(read):
    recipe, _ = read(
        "[compile]\nenable = true", {"compile.no_enable": "true", "torch_5d.no_weight_decay": "norms"}
    )
    assert (recipe.compile.enable, recipe.torch_5d.no_weight_decay) == (False, ("norms",))


def test_torchtitans_keys_become_a_mesh_and_a_plan(read):
    recipe, _ = read(
        """
        [training]
        local_batch_size = 4
        global_batch_size = 48
        [parallelism]
        data_parallel_replicate_degree = 2
        tensor_parallel_degree = 2
        pipeline_parallel_degree = 2
        pipeline_parallel_schedule = "ZBVZeroBubble"
        pipeline_parallel_microbatch_size = 2
        fsdp_reshard_after_forward = "never"
        """
    )
    layout = lay_out(recipe, world_size=24)
    assert (layout.mesh, layout.rows) == ({"pp": 2, "dp_replicate": 2, "dp": 3, "cp": 1, "tp": 2}, 8)
    wanted = {"schedule": "zb-v", "microbatches": 4, "zero": 2, "param_dtype": torch.bfloat16}
    assert {name: getattr(layout.plan, name) for name in wanted} == wanted


def test_without_a_pipeline_the_local_batch_is_the_microbatch(read):
    assert lay_out(read("[training]\nlocal_batch_size = 4")[0], 3).rows == 4
    layout = lay_out(read("[training]\nlocal_batch_size = 4\nglobal_batch_size = 20")[0], 2)
    assert (layout.rows, layout.plan.microbatches, layout.plan.schedule) == (10, 3, None)


def test_wrong_layouts(read):
    wrong = [
        ("[parallelism]\ntensor_parallel_degree = 4", 6),
        ("[parallelism]\ndata_parallel_shard_degree = 2", 4),
        ("[parallelism]\nexpert_parallel_degree = 3", 8),
        ("[parallelism]\npipeline_parallel_degree = 2\npipeline_parallel_schedule = 'dualpip'", 2),
        ("[parallelism]\npipeline_parallel_degree = 2\n[torch_5d]\nchunks = 2", 2),
        ("[training]\nglobal_batch_size = 6", 4),
        ("[training]\nglobal_batch_size = 1_000_000", 1),
    ]
    assert_expected_inline(
        "\n".join(refusal(lay_out, read(text)[0], world) for text, world in wrong),
        """\
The recipe needs a multiple of pp x dp_replicate x cp x tp = 1 x 1 x 1 x 4 = 4 ranks, and the run has 6. Start 8 (--nproc 8), or change [parallelism].
The recipe needs pp x dp_replicate x dp x cp x tp = 1 x 1 x 2 x 1 x 1 = 2 ranks, and the run has 4. Start 2 (--nproc 2), or change [parallelism].
ep=3 does not divide dp x cp x tp = 8 x 1 x 1 = 8. Use ep=2 or ep=4.
parallelism.pipeline_parallel_schedule cannot be 'dualpip'. Did you mean 'dualpipe'?
1f1b holds 1 stage a rank, not chunks=2. Use chunks=1, or the schedule interleaved or auto.
training.global_batch_size = 6 cannot be shared among 4 data ranks. Use global_batch_size=4 or global_batch_size=8.
A batch of 1,000,000 rows of 2,048 tokens is past the limit of 268,435,456 tokens. Lower the batch size or seq_len.""",
    )


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        (LRScheduler(warmup_steps=2), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (LRScheduler(warmup_steps=0, decay_ratio=0.34, min_lr_factor=0.2), [1, 1, 1, 1, 1, 0.6]),
        (LRScheduler(warmup_steps=3, decay_ratio=1, decay_type="cosine"), [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        (LRScheduler(warmup_steps=0, total_steps=4, decay_type="sqrt"), [1, 0.5, 0.2929, 0.134, 0, 0]),
        (LRScheduler(warmup_steps=200), [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
    ],
)
def test_the_rate(schedule, wanted):
    assert [rate_factor(step, 6, schedule) for step in range(1, 7)] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("start", "increment", "steps", "wanted"),
    [
        (2, None, 3, [2, 4, 6, 8, 8, 8]),
        (4, None, 4, [4, 4, 4, 4, 8, 8]),
        (1, 1, 4, [1, 2, 4, 6, 8, 8]),
        (3, 4, 4, [3, 3, 7, 7, 8, 8]),
        (8, None, 2, [8] * 6),
        (2, None, 0, [8] * 6),
    ],
)
def test_the_batch_warms_up(start, increment, steps, wanted):
    keys = Torch5D(batch_warmup_start=start, batch_warmup_increment=increment, batch_warmup_steps=steps)
    assert [rows_at(step, 8, keys) for step in range(1, 7)] == wanted


def test_which_steps_are_profiled():
    keys = Profiling(profile_freq=5, profiler_warmup=1, profiler_active=2)
    letters = {"NONE": ".", "WARMUP": "w", "RECORD": "r", "RECORD_AND_SAVE": "S"}
    assert "".join(letters[action_at(step, 14, keys).name] for step in range(1, 16)) == "..wrS..wrS....."
