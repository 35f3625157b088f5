import pytest
import torch
import torch.distributed as dist
import transformers
from peft import PeftModel
from torch.testing._internal.common_utils import instantiate_parametrized_tests, parametrize

import torch_5d as t5
from tests.trainers.support import TrainersTest, assert_same_updates, dataset, lora, make, saved_weights

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 2


@instantiate_parametrized_tests
class TestResuming(TrainersTest):
    def resumed(self, kind, first, second, model, given=dict, **settings):
        """The folders of an unbroken run and of one that stopped, and the latter's second trainer."""
        out = self.folder()
        settings = {"max_steps": 5, "warmup_steps": 1, "optim_args": "momentum=0.9"} | settings
        whole = make(kind, model, out / "whole", first, given(), **settings)
        whole.save_model(out / "start")
        whole.train()
        whole.save_model()
        make(
            kind, model, out / "broken", first, given() | {"callbacks": [Stop]}, **settings, **EVERY_STEP
        ).train()
        again = make(kind, model, out / "broken", second, given(), **settings)
        again.train(resume_from_checkpoint=True)
        again.save_model()
        losses = [[x["loss"] for x in one.state.log_history if "loss" in x] for one in (again, whole)]
        self.assertEqual(*losses, rtol=1e-3, atol=1e-5)
        return [saved_weights(out / name) for name in ("broken", "whole", "start")], out

    def test_a_run_goes_on_under_another_layout(self):
        weights, out = self.resumed("SFTTrainer", {"pp": 2}, {}, self.stored())
        assert_same_updates(*weights)
        transformers.AutoModelForCausalLM.from_pretrained(out / "broken/checkpoint-2")
        self.assertEqual(transformers.AutoTokenizer.from_pretrained(out / "broken").eos_token, "<eos>")

    @pytest.mark.slow
    def test_an_adapter_goes_on_and_its_checkpoint_has_no_base_weights(self):
        model = self.stored(hidden_size=64, intermediate_size=256)
        weights, out = self.resumed(
            "DPOTrainer", {"tp": 2}, {"pp": 2}, model, lambda: {"peft_config": lora()}
        )
        assert_same_updates(*weights)
        state = sum(x.stat().st_size for x in (out / "broken/checkpoint-2/torch_5d").iterdir())
        self.assertLess(state, (model / "model.safetensors").stat().st_size / 2)
        PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(model), out / "broken")

    @pytest.mark.slow
    @parametrize("layout", [{"pp": 2}, {}], name_fn=lambda x: "_".join(x) or "dp")
    def test_on_its_own_layout_grpo_draws_the_same_samples(self, layout):
        own = {"optim": "adamw_torch_fused", "optim_args": None, "learning_rate": 0.01}
        (broken, whole, _), _ = self.resumed(
            "GRPOTrainer", layout, layout, self.stored(), lambda: {"rollout_func": None}, **own
        )
        self.assertEqual(broken, whole, rtol=0, atol=0)

    @pytest.mark.slow
    def test_adamw_goes_on_from_experts_to_a_pipeline(self):
        own = {"optim": "adamw_torch_fused", "optim_args": None, "learning_rate": 0.01, "adam_epsilon": 1e-3}
        weights, _ = self.resumed("Trainer", {"ep": 2}, {"pp": 2}, self.stored("mixtral"), **own)
        assert_same_updates(*weights)

    @pytest.mark.slow
    def test_what_cannot_go_on_is_refused(self):
        model, out = self.stored(), self.folder()
        make("Trainer", model, out, {}, max_steps=1, **EVERY_STEP).train()
        with self.assertRaisesRegex(
            t5.CheckpointError, "trained on 8 samples a step, and this run would take 4"
        ):
            make("Trainer", model, out, {"pp": 2}, per_device_train_batch_size=2).train(True)
        with self.assertRaisesRegex(t5.CheckpointError, "has no optimizer state in torch_5d/"):
            make("Trainer", model, out, {}).train(str(model))
        dist.barrier()

    @pytest.mark.slow
    def test_split_batches_go_on_with_other_data_ranks(self):
        split = {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 4}
        assert_same_updates(*self.resumed("Trainer", {}, {"pp": 2}, self.stored(), **split)[0])

    @pytest.mark.slow
    def test_a_stream_goes_on_with_other_data_ranks_only_if_they_read_it_in_the_same_order(self):
        def resumed(shards):
            stream = {"train_dataset": dataset("SFTTrainer", 40).to_iterable_dataset(shards)}
            return self.resumed("SFTTrainer", {}, {"pp": 2}, self.stored(), lambda: stream)[0]

        assert_same_updates(*resumed(1))
        with self.assertRaisesRegex(t5.CheckpointError, "read the 2 shards of train_dataset in another"):
            resumed(2)
        dist.barrier()

    @pytest.mark.slow
    @parametrize("save_only_model", [False, True])
    def test_the_best_model_comes_back_and_old_checkpoints_go(self, save_only_model):
        out = self.folder()
        trainer = make(
            "Trainer",
            self.stored(),
            out,
            {"pp": 2},
            {"eval_dataset": dataset("Trainer").select(range(32))},
            eval_strategy="steps",
            load_best_model_at_end=True,
            greater_is_better=True,  # so that it is the first
            save_only_model=save_only_model,
            save_total_limit=2,
            **EVERY_STEP,
        )
        trainer.train()
        self.assertEqual(sorted(x.name for x in out.glob("checkpoint-*")), ["checkpoint-1", "checkpoint-3"])
        torch.testing.assert_close(
            t5.full_state_dict(trainer.model), saved_weights(out / "checkpoint-1"), rtol=0, atol=0
        )
        dist.barrier()
