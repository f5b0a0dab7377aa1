"""What plain transformers and PEFT make of a release, with one example at a time."""

import warnings

import peft
import torch
from transformers import AutoTokenizer

from tests import reference
from tests.families.catalog import released


class Plain:
    def __init__(self, folder, adapter=None, **options):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = released(folder, **options)
        if adapter:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*(missing|unexpected|no .* matched)")
                self.model = peft.PeftModel.from_pretrained(self.model, adapter, is_trainable=True)
            # In eval mode, bitsandbytes may repack its weights for a kernel that has no gradient.
            self.model.train("quantization_config" in options)

    def logits(self, row):
        ids = reference.padded(self.tokenizer, [row])["input_ids"]
        return self.model(input_ids=ids, use_cache=False).logits[0]

    def loss(self, rows):
        """The mean over the answers' tokens, without a mixture's auxiliary loss."""
        logits = torch.cat([self.logits(row)[:-1] for row in rows])
        labels = torch.cat([reference.padded(self.tokenizer, [r])["labels"][0, 1:] for r in rows])
        return torch.nn.functional.cross_entropy(logits.float(), labels)

    def gradients(self, rows):
        self.loss(rows).backward()
        return {name: one.grad for name, one in self.model.named_parameters() if one.requires_grad}
