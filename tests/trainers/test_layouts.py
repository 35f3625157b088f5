"""Each trainer ends three SGD steps with the weights and the log of the stock one in one process."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import get_peft_model
from torch.testing._internal.common_utils import instantiate_parametrized_tests, parametrize

from tests.trainers.support import CONFIGS, TrainersTest, dataset, lora, make, tokenizer

KINDS = list(CONFIGS)
# GRPO's batches are put together by prompt, and these are means over batches.
BY_BATCH = {"GRPOTrainer": ("entropy", "kl")}


def causal(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def without_balance_loss(kind):
    return {} if kind in ("Trainer", "RewardTrainer") else {"router_aux_loss_coef": 0.0}


@instantiate_parametrized_tests
class TestTwoRanks(TrainersTest):
    @parametrize("kind", KINDS)
    def test_pipeline(self, kind):
        evaluated = {"eval_strategy": "steps", "eval_steps": 2}
        self.assert_trains_as_stock(
            kind,
            {"pp": 2},
            given=lambda: {"eval_dataset": dataset(kind, 8, seed=1)},
            without=BY_BATCH.get(kind, ()),
            **evaluated | ({"beta": 0.1, "temperature": 0.7} if kind == "GRPOTrainer" else {}),
        )


@pytest.mark.slow
@instantiate_parametrized_tests
class TestFourRanks(TrainersTest):
    world_size = 4

    @parametrize("kind", KINDS)
    def test_data_and_tensor(self, kind):
        self.assert_trains_as_stock(kind, {"tp": 2}, without=BY_BATCH.get(kind, ()), weight_decay=0.1)

    @parametrize("kind", KINDS)
    def test_context_and_experts(self, kind):
        model = self.stored("mixtral", classes=int(kind == "RewardTrainer"))
        settings = without_balance_loss(kind)
        self.assert_trains_as_stock(
            kind, {"cp": 2, "ep": 2}, model, without=BY_BATCH.get(kind, ()), **settings
        )

    @parametrize("kind", KINDS[1:])
    def test_lora(self, kind):
        task = {"task_type": "SEQ_CLS"} if kind == "RewardTrainer" else {}
        self.assert_trains_as_stock(
            kind,
            {"pp": 2},
            given=lambda: {"peft_config": lora(**task)},
            without=BY_BATCH.get(kind, ()),
            **({"beta": 0.1} if kind == "GRPOTrainer" else {}),
        )


class OnLogits:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        loss = outputs.loss + 0.01 * (outputs.logits.square().mean(-1) * inputs["attention_mask"]).mean()
        return (loss, outputs) if return_outputs else loss


class Doubled:
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


def accuracy(prediction):
    counted = prediction.label_ids != -100
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids)[counted].mean()}


def summed(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(2 * logits, targets, reduction="sum") / num_items_in_batch


@pytest.mark.slow
class TestArguments(TrainersTest):
    def test_a_loss_of_ones_own_on_logits(self):
        self.assert_trains_as_stock("Trainer", {"tp": 2}, base=OnLogits)
        self.assert_trains_as_stock("Trainer", {}, given=lambda: {"compute_loss_func": summed})
        self.assert_trains_as_stock("Trainer", {"cp": 2}, label_smoothing_factor=0.1)

    def test_a_changed_loss_under_a_pipeline(self):
        for kind in ("Trainer", "SFTTrainer"):
            self.assert_trains_as_stock(kind, {"pp": 2}, base=Doubled, max_grad_norm=0.0)

    def test_metrics_count_each_sample_once(self):
        given = {"eval_dataset": dataset("Trainer", 7, seed=1), "compute_metrics": accuracy}
        for layout in ({"tp": 2}, {}):
            self.assert_trains_as_stock(
                "Trainer",
                layout,
                given=lambda: given,
                without=() if layout else ("eval_loss",),  # The last batch is filled up, as under DDP.
                eval_strategy="epoch",
                include_num_input_tokens_seen="non_padding",
            )

    def test_a_classifier(self):
        model = self.stored(classes=3)

        def given():
            data = dataset("Trainer").map(lambda x: {"label": x["input_ids"][0] % 3})
            return {
                "model": transformers.AutoModelForSequenceClassification.from_pretrained(model),
                "data_collator": transformers.DataCollatorWithPadding(tokenizer()),
                "train_dataset": data,
                "eval_dataset": data.select(range(8)),
                "compute_metrics": accuracy,
            }

        for layout in ({"pp": 2}, {}):
            self.assert_trains_as_stock("Trainer", layout, model, given, eval_strategy="epoch")

    def test_an_optimizer_that_was_made_for_the_plain_model(self):
        model = self.stored()

        def given():
            plain = causal(model)
            groups = [{"params": plain.model.parameters()}, {"params": plain.lm_head.parameters(), "lr": 0.2}]
            return {"model": plain, "optimizers": (torch.optim.SGD(groups, 0.05, momentum=0.9), None)}

        self.assert_trains_as_stock("Trainer", {"pp": 2}, model, given)

    def test_a_stream(self):
        self.assert_trains_as_stock(
            "Trainer",
            {"pp": 2},
            given=lambda: {"train_dataset": dataset("Trainer").to_iterable_dataset()},
            accelerator_config={"dispatch_batches": False},
        )

    def test_sft(self):
        self.assert_trains_as_stock("SFTTrainer", {"cp": 2}, packing=True, max_length=16)
        self.assert_trains_as_stock("SFTTrainer", {"pp": 2}, padding_free=True, max_length=None)
        self.assert_trains_as_stock("SFTTrainer", {"pp": 2}, loss_type="dft")
        self.assert_trains_as_stock("SFTTrainer", {"pp": 2}, gradient_accumulation_steps=4)

    def test_dpo(self):
        self.assert_trains_as_stock("DPOTrainer", {"tp": 2}, loss_type=["ipo", "sft"], use_weighting=True)
        self.assert_trains_as_stock("DPOTrainer", {"pp": 2}, sync_ref_model=True, ref_model_sync_steps=1)
        self.assert_trains_as_stock("DPOTrainer", {"pp": 2}, precompute_ref_log_probs=True)

    def test_a_reference_has_the_weights_that_were_named(self):
        model, other = self.stored(), self.folder()
        for precompute in (False, True):
            config = transformers.AutoConfig.from_pretrained(model)
            config.name_or_path = str(other / "absent")
            with torch.device("meta"):
                given = {"model": transformers.AutoModelForCausalLM.from_config(config), "weights": model}
            settings = {"precompute_ref_log_probs": precompute, "max_steps": 1}
            trainer = make("DPOTrainer", model, other, {"pp": 2}, given, **settings)
            self.assertEqual(trainer.train().training_loss, math.log(2), rtol=1e-5, atol=0)

    def test_dpo_from_an_adapter_that_is_its_own_reference(self):
        model = self.stored()

        def given():
            torch.manual_seed(0)
            return {"model": get_peft_model(causal(model), lora())}

        self.assert_trains_as_stock("DPOTrainer", {"pp": 2}, model, given)

    def test_grpo(self):
        by_batch = BY_BATCH["GRPOTrainer"]
        self.assert_trains_as_stock("GRPOTrainer", {"tp": 2}, loss_type="bnpo", entropy_coef=0.1)
        # Positions count from the padding, which the old policy must then have as the new one does.
        self.assert_trains_as_stock(
            "GRPOTrainer",
            {"pp": 2},
            self.stored("gpt2"),
            without=(*by_batch, "clip_ratio"),
            steps_per_generation=4,
            num_iterations=2,
            loss_type="grpo",
        )
