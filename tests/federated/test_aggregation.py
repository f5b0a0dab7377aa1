"""Known adapters on layers that are not square, against whole matrices."""

import weakref
from collections import Counter

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher.federated import aggregation
from launcher.federated.aggregation import aggregate
from launcher.federated.factors import Factors

LAYER = Factors("A", "B", scale=2.0)


def drawn(rank, outputs=7, inputs=11):
    return {"A": torch.randn(rank, inputs), "B": torch.randn(outputs, rank)}


def joined(folder, adapters, shares, before, by_svd, layer=LAYER):
    paths = [folder / f"{number}.safetensors" for number in range(len(adapters))]
    for path, tensors in zip(paths, adapters, strict=True):
        save_file(tensors, path)
    shares = dict(zip(paths, shares, strict=True))
    return aggregate(shares, before, [layer], by_svd, torch.device("cpu"), lambda: None)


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


class Cost(TorchDispatchMode):
    """Counts the numbers that operations take in, and those that their results hold at a time."""

    work = largest = held = peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            given = [one for one in tree_leaves(args) if torch.is_tensor(one)]
            self.work += sum(one.numel() for one in given)
            for made in filter(torch.is_tensor, tree_leaves(result)):
                self.largest = max(self.largest, made.numel())
                if not any(made is one for one in given):
                    self._hold(made.numel())
                    weakref.finalize(made.untyped_storage(), self._hold, -made.numel())
        return result

    def _hold(self, count):
        self.held += count
        self.peak = max(self.peak, self.held)


@pytest.mark.parametrize("by_svd", [False, True])
def test_few_clients_form_no_full_size_matrix(tmp_path, by_svd):
    adapters = [drawn(4, 900, 700) for _ in range(3)]
    with Cost() as cost:
        joined(tmp_path, adapters, [0.2, 0.3, 0.5], adapters[0], by_svd)
    assert cost.largest < 900 * 700 / 10


@pytest.mark.parametrize("method", ["fedavg", "ffa", "svd"])
def test_ten_times_the_clients_take_ten_times_the_work_and_no_more_memory(
    tmp_path, monkeypatch, method
):
    def counted(path, framework):
        reads[path] += 1
        return safe_open(path, framework)

    monkeypatch.setattr(aggregation, "safe_open", counted)
    before, costs = drawn(4, 48, 32), []
    frozen = {"A": before["A"]} if method == "ffa" else {}
    for count in (50, 500):
        adapters, reads = [drawn(4, 48, 32) | frozen for _ in range(count)], Counter()
        with Cost() as cost:
            joined(tmp_path, adapters, [1 / count] * count, before, method == "svd")
        assert list(reads.values()) == [1] * count
        costs.append(cost)
    few, many = costs
    assert many.work < 10.5 * few.work
    assert many.peak == few.peak < 5 * 48 * 32


@pytest.mark.parametrize("by_svd", [False, True])
@pytest.mark.parametrize("count", [1, 9, 10, 11, 27])  # The tenth outgrows the whole matrix.
def test_stacked_and_dense_sums_give_each_experts_result_and_the_error(tmp_path, count, by_svd):
    torch.manual_seed(count)
    layer = Factors("A", "B", scale=2.0, experts=3)
    adapters = [drawn(3 * 2, 48, 32) for _ in range(count)]
    shares = torch.rand(count).softmax(0).tolist()
    tensors, error = joined(tmp_path, adapters, shares, drawn(3 * 2, 48, 32), by_svd, layer)

    def product(one):
        a, b = layer.matrices(one["A"].double(), one["B"].double())
        return b @ a

    weighted = list(zip(shares, adapters, strict=True))
    exact = sum(p * product(one) for p, one in weighted)
    if by_svd:
        u, s, v = torch.linalg.svd(exact)
        expected = (u[:, :, :2] * s[:, None, :2]) @ v[:, :2]
    else:
        expected = product({key: sum(p * one[key].double() for p, one in weighted) for key in "AB"})
    torch.testing.assert_close(product(tensors).float(), expected.float())
    assert error == pytest.approx(float((expected - exact).norm() / exact.norm()), abs=1e-6)
