import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.ranks import PATIENCE, on_ranks


def timeouts_of_later_groups(world):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
    groups = [dist.new_group([0, 1]), *mesh.get_all_groups()]
    return {one._get_backend(world.device).options._timeout.total_seconds() for one in groups}


@pytest.mark.ranks
def test_groups_that_engines_make_wait_as_long_as_the_world_does():
    assert on_ranks(2, timeouts_of_later_groups) == [{PATIENCE}] * 2
