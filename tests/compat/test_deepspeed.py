"""DeepSpeed still does what launcher/compat/deepspeed.py relies on. It runs only in the ranks."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

from launcher.compat import deepspeed as compat
from tests.ranks import on_ranks

pytestmark = pytest.mark.ranks
MOMENTS = ("exp_avg", "exp_avg_sq")


def settings(stage):
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}


def join():
    import deepspeed

    compat.forgo_shared_memory_op()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


def started(stage, value=1.0):
    module = nn.Linear(4, 2, bias=False)
    nn.init.constant_(module.weight, value)
    adamw = torch.optim.AdamW(module.parameters())
    engine, optimizer, _, _ = join().initialize(
        model=module, optimizer=adamw, config=settings(stage), dist_init_required=False
    )
    return engine, optimizer, module.weight


def check_setup(world):
    import deepspeed

    # Where a compiler is at hand, DeepSpeed's own probe says this.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = True
    builder = type(deepspeed.accelerator.get_accelerator().create_op_builder("ShareMemCommBuilder"))
    with patch.object(builder, "load") as build:
        join()
    assert not build.called
    assert "stage3_max_live_parameters" in {
        field.alias for field in compat.zero_config_class().model_fields.values()
    }
    with compat.without_broadcasts():
        assert (started(2, world.rank)[2] == world.rank).all()
    assert (started(2, world.rank)[2] == 0).all()
    linear = nn.functional.linear
    compat.install_linear(settings(3))
    assert nn.functional.linear is not linear


def test_nothing_is_compiled_or_broadcast_and_linear_is_replaced():
    on_ranks(2, check_setup)


def check_a_step(world, stage):
    from deepspeed import utils as public

    engine, optimizer, weight = started(stage)
    assert (compat.is_partitioned(weight), compat.whole_shape(weight)) == (stage == 3, (2, 4))
    compat.reset_adam(optimizer, stage == 3, MOMENTS, step=9)
    assert not public.safe_get_full_optimizer_state(weight, "exp_avg").any()
    gradient = torch.arange(1.0, 9.0).view(2, 4) / 100
    own = slice(4 * world.rank, 4 * world.rank + 4)
    for keep in (True, False):
        with compat.gradients_kept_local(engine, optimizer, keep):
            loss = (engine(torch.eye(4)).T * gradient).sum()
            with torch.profiler.profile() as profile:
                engine.backward(loss)
        assert any("c10d" in e.name and "reduce" in e.name for e in profile.events()) != keep
    total = 2 * gradient.flatten()
    if stage == 3:
        torch.testing.assert_close(compat.own_gradient(optimizer, weight), total[own])
        compat.own_gradient(optimizer, weight).mul_(2)
        total *= 2
    engine.step()
    assert [float(state["step"]) for state in optimizer.optimizer.state.values()] == [10]
    moment = public.safe_get_full_optimizer_state(weight, "exp_avg").flatten()
    torch.testing.assert_close(moment, total / 10)
    if stage == 3:
        whole = public.safe_get_full_fp32_param(weight).flatten()
        assert compat.own_weight(weight).equal(whole[own])
    else:
        start, values = compat.own_moment(optimizer, weight, "exp_avg", world.rank)
        assert start == own.start and values.equal(moment[own])


@pytest.mark.parametrize("stage", [2, 3])
def test_gradients_wait_and_each_ranks_state_is_where_we_look(stage):
    on_ranks(2, check_a_step, stage)
