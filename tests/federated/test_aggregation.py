"""Known adapters on layers that are not square, against whole matrices."""

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher.federated.aggregation import aggregate
from launcher.federated.factors import Factors

LAYER = Factors("A", "B", scale=2.0)


def drawn(rank, outputs=7, inputs=11):
    return {"A": torch.randn(rank, inputs), "B": torch.randn(outputs, rank)}


def joined(folder, adapters, shares, before, by_svd):
    paths = [folder / f"{number}.safetensors" for number in range(len(adapters))]
    for path, tensors in zip(paths, adapters, strict=True):
        save_file(tensors, path)
    shares = dict(zip(paths, shares, strict=True))
    return aggregate(shares, before, [LAYER], by_svd, torch.device("cpu"), lambda: None)


def test_change_of_two_known_adapters_is_their_weighted_mean_not_its_transpose(tmp_path):
    first = {"A": torch.tensor([[1.0, 0, 0]]), "B": torch.tensor([[0.0], [4]])}
    second = {"A": torch.tensor([[0.0, 0, 1]]), "B": torch.tensor([[8.0], [0]])}
    tensors, error = joined(tmp_path, [first, second], [0.75, 0.25], drawn(2, 2, 3), by_svd=True)
    torch.testing.assert_close(tensors["B"] @ tensors["A"], torch.tensor([[0.0, 0, 2], [3, 0, 0]]))
    assert error < 1e-7

    tensors, error = joined(tmp_path, [first, second], [0.75, 0.25], first, by_svd=False)
    assert (tensors["A"].tolist(), tensors["B"].tolist()) == ([[0.75, 0, 0.25]], [[2], [3]])
    assert error == pytest.approx(((1.5**2 + 1.5**2 + 0.75**2 + 0.75**2) / 13) ** 0.5)


@pytest.mark.parametrize("seed", range(20))
def test_svd_is_the_best_approximation_whatever_the_ranks_and_their_order(tmp_path, seed):
    torch.manual_seed(seed)
    rank, count, outputs, inputs = (int(torch.randint(1, most, ())) for most in (9, 80, 14, 14))
    adapters = [drawn(int(torch.randint(rank, ())) + 1, outputs, inputs) for _ in range(count)]
    shares, before = torch.rand(count).softmax(0).tolist(), drawn(rank, outputs, inputs)
    tensors, error = joined(tmp_path, adapters, shares, before, by_svd=True)
    exact = sum(
        p * a["B"].double() @ a["A"].double() for p, a in zip(shares, adapters, strict=True)
    )
    u, s, v = torch.linalg.svd(exact, full_matrices=False)
    best = (u[:, :rank] * s[:rank]) @ v[:rank]
    torch.testing.assert_close(tensors["B"] @ tensors["A"], best.float())
    assert error == pytest.approx(float(s[rank:].norm() / s.norm()), abs=1e-6)
    backwards, _ = joined(tmp_path, adapters[::-1], shares[::-1], before, by_svd=True)
    torch.testing.assert_close(backwards, tensors)


def test_layer_that_no_client_changed_can_still_learn_after_svd(tmp_path):
    before = drawn(3) | {"B": torch.zeros(7, 3)}
    tensors, error = joined(tmp_path, [before, before], [0.5, 0.5], before, by_svd=True)
    torch.testing.assert_close(tensors, before)
    assert error == 0


@pytest.mark.parametrize("by_svd", [False, True])
def test_no_full_size_matrix_is_formed(tmp_path, by_svd):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(one.numel() for one in tree_leaves(result) if torch.is_tensor(one))
            return result

    adapters = [drawn(4, 900, 700) for _ in range(3)]
    with Sizes():
        joined(tmp_path, adapters, [0.2, 0.3, 0.5], adapters[0], by_svd)
    assert max(sizes) < 900 * 700 / 10
