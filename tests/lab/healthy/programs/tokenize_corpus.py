"""Trains a tokenizer, and tokenizes a corpus with `datasets` across two processes."""

import datasets
import tokenizers
from common import running, sentence

texts = [sentence() for _ in range(150_000)]
while running():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 8000, show_progress=False)

    def encode(rows, tokenizer=tokenizer):
        return {"ids": [tokenizer.encode(text).ids for text in rows["text"]]}

    corpus = datasets.Dataset.from_dict({"text": texts}).map(encode, batched=True, num_proc=2)
    corpus.shuffle().save_to_disk("tokenized")
