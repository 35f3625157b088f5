"""What the arguments become, and what is refused."""

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
import trl

import torch_5d as t5
from tests.tiny import tiny
from tests.trainers.support import TrainersTest, alone, dataset, make, tokenizer
from torch_5d import trainers


class TestArguments(TrainersTest):
    def test_what_cannot_be_honoured_is_refused_by_name(self):
        model, out = self.stored(), self.folder()
        cases = [
            (
                "Trainer",
                {},
                {"neftune_noise_alpha": 5, "optim": "adafactor"},
                "neftune_noise_alpha=5 .*\noptim=",
            ),
            ("Trainer", {}, {"save_on_each_node": True}, "save_on_each_node=True"),
            ("Trainer", {"pp": 2}, {"label_smoothing_factor": 0.1}, "label_smoothing_factor .* pp=2"),
            ("Trainer", {"tp": 2}, {"train_sampling_strategy": "batch_rebalance"}, "train_sampling_strategy"),
            ("GRPOTrainer", {}, {"use_vllm": True}, "use_vllm=True .*stream_weights"),
            ("GRPOTrainer", {"pp": 2}, {"num_generations": 16}, "num_generations=16 .* 4 x 1 x 2 = 8"),
        ]
        for kind, layout, settings, message in cases:
            with self.assertRaisesRegex(t5.PlanError, message):
                make(kind, model, out, layout, **settings)
        with self.assertRaisesRegex(t5.PlanError, "compute_metrics is not supported with pp=2"):
            make("Trainer", model, out, {"pp": 2}, {"compute_metrics": dict})
        with self.assertRaisesRegex(t5.PlanError, "The optimizer Adafactor is not supported"):
            make("Trainer", model, out, {}, {"optimizer_cls_and_kwargs": (torch.optim.Adafactor, {})}).train()
        drafting = t5.add_mtp(tiny("llama"))
        with self.assertRaisesRegex(t5.PlanError, "The model's mtp adds a loss of its own"):
            make("SFTTrainer", model, out, {}, {"model": drafting}, loss_type="dft").train()
        empty = transformers.AutoModelForCausalLM.from_pretrained(model, device_map="meta", use_kernels=False)
        with self.assertRaisesRegex(t5.PlanError, "loaded on the meta device"):
            make("Trainer", model, out, {}, {"model": empty})
        with torch.device("meta"):
            given = {"ref_model": transformers.AutoModelForCausalLM.from_config(empty.config)}
        with self.assertRaisesRegex(t5.PlanError, "ref_model is on the meta device"):
            make("DPOTrainer", model, out, {}, given | {"weights": model})
        dist.barrier()

    def test_a_parallel_model_is_sent_to_our_trainers(self):
        model, out = t5.parallelize(tiny("llama"), t5.init_mesh(device="cpu")), self.folder()
        args = transformers.TrainingArguments(str(out), use_cpu=True)
        data = {"train_dataset": dataset("DPOTrainer"), "processing_class": tokenizer()}
        for attempt in (
            lambda: transformers.Trainer(model, args),
            lambda: accelerate.Accelerator(cpu=True).prepare(model),
            lambda: accelerate.Accelerator(cpu=True).prepare_model(model),
            lambda: trl.DPOTrainer(model, args=trl.DPOConfig(str(out), use_cpu=True), **data),
            lambda: trainers.Trainer(model, args),
        ):
            with self.assertRaisesRegex(t5.PlanError, "plain model.*mesh="):
                attempt()
        dist.barrier()

    def test_arguments_fill_in_the_plan(self):
        model, out = self.stored(), self.folder()
        trainer = make(
            "SFTTrainer", model, out, {}, bf16=True, seed=7, activation_offloading=True, max_steps=1
        )
        plan = trainer.model.plan
        found = plan.param_dtype, plan.recompute, plan.seed, plan.offload_activations
        self.assertEqual(found, (torch.bfloat16, "full", 7, True))
        self.assertTrue(torch.tensor(trainer.train().training_loss).isfinite())
        plan = make("SFTTrainer", model, out, {"recompute": "selective"}).model.plan
        self.assertEqual((plan.param_dtype, plan.recompute), (None, "selective"))
        dist.barrier()

    def test_cpu_ranks_that_accelerate_took_for_jobs_of_their_own_are_joined(self):
        model, out = self.stored(), self.folder()
        with alone():
            trainer = make("Trainer", model, out, {}, use_cpu=False)
        self.assertEqual((trainer.args.world_size, trainer.is_world_process_zero()), (2, self.rank == 0))
        dist.barrier()

    @pytest.mark.slow
    def test_the_routers_loss_is_the_same_under_every_layout(self):
        model, out, found = self.stored("mixtral"), self.folder(), {}
        for kind in ("SFTTrainer", "DPOTrainer"):
            for name, layout, weight in (
                ("pp", {"pp": 2}, 0.5),
                ("ep", {"ep": 2}, 0.5),
                ("off", {"ep": 2}, 0.0),
            ):
                trainer = make(kind, model, out, layout, router_aux_loss_coef=weight, max_steps=1)
                loss = trainer.train().training_loss
                found[name] = (
                    loss,
                    t5.full_state_dict(trainer.model),
                    trainer.state.log_history[0].get("aux_loss"),
                )
                self.assertFalse(trainer.model.config.output_router_logits)
            self.assertEqual(found["pp"], found["ep"])
            self.assertNotEqual(found["ep"][1], found["off"][1])
            self.assertEqual(found["ep"][0], found["off"][0] + 0.5 * found["ep"][2], rtol=1e-5, atol=0)
            self.assertTrue(1.5 < found["ep"][2] < 4)  # transformers' is top_k for an even load.
        dist.barrier()
