"""Fine-tunes a text classifier with the Transformers trainer, on padded batches, with evaluations and checkpoints."""

import datasets
import torch
import transformers as hf
from common import SEED, dice, running


class Stop(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = not running()


def texts(count):
    ids = [dice.choices(range(1, 8000), k=dice.randint(8, 96)) for _ in range(count)]
    return datasets.Dataset.from_dict({"input_ids": ids, "labels": [row[0] % 2 for row in ids]}).with_format("torch")


def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": torch.stack([row["labels"] for row in rows])}


config = hf.DistilBertConfig(vocab_size=8000, dim=192, hidden_dim=768, n_layers=dice.randint(2, 4), n_heads=4)
arguments = hf.TrainingArguments(
    "out",
    seed=SEED,
    per_device_train_batch_size=dice.choice([8, 16]),
    gradient_accumulation_steps=dice.choice([1, 2]),
    num_train_epochs=1000,
    eval_strategy="steps",
    eval_steps=100,
    save_steps=150,
    save_total_limit=1,
    report_to="none",
    use_cpu=True,
)
model = hf.DistilBertForSequenceClassification(config)
hf.Trainer(model, arguments, pad, train_dataset=texts(4000), eval_dataset=texts(300), callbacks=[Stop()]).train()
