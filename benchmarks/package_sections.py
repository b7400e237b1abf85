"""Make a set for `embeddings_table --own`: Debian's one-line package descriptions, labelled by their section.

The maintainers wrote both. It needs `apt-cache`, PyTorch and transformers. Usage: `OUTPUT.npz`.
"""

import re
import subprocess
import sys

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "intfloat/e5-small-v2"
PER_SECTION = 120


def descriptions():
    sections = {}
    for entry in subprocess.run(["apt-cache", "dumpavail"], capture_output=True, text=True).stdout.split("\n\n"):
        fields = dict(re.findall(r"^(Section|Description): (.*)$", entry, re.MULTILINE))
        if len(fields) == 2:
            sections.setdefault(fields["Section"].split("/")[-1], set()).add(fields["Description"])
    random = np.random.default_rng(0)
    return [
        random.permutation(sorted(texts))[:PER_SECTION]
        for _, texts in sorted(sections.items())
        if len(texts) >= PER_SECTION
    ]


def main(path):
    tokenizer, model, rows = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL), []
    for texts in descriptions():
        tokens = tokenizer([f"query: {text}" for text in texts], padding=True, truncation=True, return_tensors="pt")
        with torch.no_grad():
            sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(dim=1)
        rows.append(torch.nn.functional.normalize(sums).numpy())
    np.savez(path, x=np.concatenate(rows), y=np.repeat(np.arange(len(rows)), PER_SECTION))


if __name__ == "__main__":
    main(sys.argv[1])
