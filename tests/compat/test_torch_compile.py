import torch

from launcher.compat.torch_compile import mark_rows_dynamic, without_compile_workers


def test_marked_rows_may_change_and_other_sizes_may_not():
    graphs = []
    counting = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    double = torch.compile(lambda x: 2 * x, backend=counting, dynamic=False)
    mark_rows_dynamic(first := torch.ones(3, 4))
    for tensor, count in [(first, 1), (torch.ones(9, 4), 1), (torch.ones(3, 5), 2)]:
        double(tensor)
        assert len(graphs) == count


def test_inductor_uses_no_pool_of_workers():
    from torch._inductor import async_compile, config

    with config.patch(compile_threads=32):
        with without_compile_workers():
            assert async_compile.get_compile_threads() == 1
        assert async_compile.get_compile_threads() == 32
