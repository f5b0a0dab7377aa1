"""An adapter on the released class, as its users load it."""

import peft
import torch

from tests.families import catalog

IDS = torch.arange(3, 23)[None]


def adapted(base, adapter):
    """PEFT raises an error if the file and the adapted modules differ in any tensor."""
    model = catalog.released(base)
    return peft.PeftModel.from_pretrained(model, adapter, strict_adapter_check="error").eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits
