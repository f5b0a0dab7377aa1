"""The catalog's mixtures, and their experts as plain PEFT names them."""

from tests.families.catalog import FAMILIES

MIXTURES = [name for name, family in FAMILIES.items() if family.experts]


def expert_parameters(model):
    return sorted(
        {
            ".".join(name.split(".")[-2:])
            for name, parameter in model.named_parameters()
            if parameter.ndim == 3 and ".experts." in name
        }
    )
