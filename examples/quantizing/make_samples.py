"""Tokenize sentences.txt in batches: the first is the test's input, and the others calibrate."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

BATCH, TOKENS = 4, 16

tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
tokenizer.enable_padding(length=TOKENS)
tokenizer.enable_truncation(TOKENS)
sentences = Path("sentences.txt").read_text().splitlines()
Path("samples").mkdir(exist_ok=True)
for start in range(0, len(sentences), BATCH):
    rows = tokenizer.encode_batch(sentences[start : start + BATCH])
    np.savez(
        f"samples/{start}.npz" if start else "test.npz",
        input_ids=[row.ids for row in rows],
        attention_mask=[row.attention_mask for row in rows],
        token_type_ids=[row.type_ids for row in rows],
    )
