"""`init` on hosts whose GPUs are renumbered, hidden, shared, badly linked or failing."""

import warnings

import jax
import numpy as np
import pytest
from jax import lax
from support import Ranks, assert_on_every_rank, small_integers

import jax_rocm_ar as jra
from amd.stand_in.library import INVALID_VALUE, OUT_OF_MEMORY
from jax_rocm_ar._src.runtime import lifecycle


def address(gpu):
    return f"0000:{0xA0 + gpu:02x}:00.0"


def write_kfd_topology(folder, hives):
    """A CPU node, then a node for each GPU. `hives` has their xGMI hives, 0 for none."""
    nodes = [dict(cpu_cores_count=64, simd_count=0, location_id=0, domain=0, hive_id=0)]
    for gpu, hive in enumerate(hives):
        nodes.append(dict(simd_count=1216, location_id=(0xA0 + gpu) << 8, domain=0, hive_id=hive))
    for index, node in enumerate(nodes):
        (folder / f"nodes/{index}").mkdir(parents=True)
        text = "".join(f"{name} {value}\n" for name, value in node.items())
        (folder / f"nodes/{index}/properties").write_text(text)
    return folder


def start(hip):
    """The warnings of `init`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jra.init(timeout=100)
    return [str(warning.message) for warning in caught if "jax_rocm_ar" in str(warning.message)]


def sum_over(hip, groups=None, elements=64):
    """Checks a sum over these groups. Returns its record, and the kernels that it launched."""
    ranks = Ranks(jax.devices())
    x = small_integers((ranks.count, elements))
    f = jax.jit(ranks.map(lambda x: jra.psum(x, "x", axis_index_groups=groups), check_vma=False))
    result, launches = hip.run(f, ranks.put(x))
    for shard in result.addressable_shards:
        group = next(g for g in groups or [range(ranks.count)] if shard.index[0].start in g)
        np.testing.assert_array_equal(shard.data[0], x[list(group)].sum(0))
    [record] = jra.explain(f, ranks.put(x))
    return record, [launch.kernel for launch in launches]


def gather_axis_index(hip):
    assert start(hip) == []
    ranks = Ranks(jax.devices())
    x = np.zeros((ranks.count, 1), np.int32)
    compiled = ranks.compile(lambda x: jra.all_gather(x[0] + lax.axis_index("x"), "x"), x)
    result, launches = hip.run(compiled, ranks.put(x))
    assert_on_every_rank(result, np.arange(ranks.count, dtype=np.int32))
    assert sorted(launch.gpu for launch in launches) == sorted(hip.gpus)
    topology = lifecycle.start_if_alone("cpu")
    return [member.address for member in topology.members.values()], list(topology.links.values())


def streams_by_priority(hip):
    assert start(hip) == []
    lowest, usual = 1, 0
    return hip.api.StandInCountStreams(lowest), hip.api.StandInCountStreams(usual)


def test_our_streams_share_no_hardware_queue_with_those_of_xla(host):
    assert host([[0, 1]]).run(streams_by_priority) == [(2, 0)]


def test_renumbered_gpus_are_matched_by_address(host):
    four = host([[5, 2, 7, 0]])
    four.run(link_by_pcie, 5, 7)
    [(addresses, links)] = four.run(gather_axis_index)
    assert addresses == [address(gpu) for gpu in (5, 2, 7, 0)]
    assert links == ["xgmi", "pcie", "xgmi", "xgmi", "xgmi", "xgmi"]


def test_processes_that_each_see_their_gpu_as_device_0_find_their_links(host, tmp_path):
    hive = 2**63 + 5
    topology = write_kfd_topology(tmp_path, [0, 0, hive, 0, 0, hive, 0, 9])
    for addresses, links in host([[5], [2], [7], [0]], kfd_topology=topology).run(
        gather_axis_index
    ):
        assert addresses == [address(gpu) for gpu in (5, 2, 7, 0)]
        assert links == ["xgmi", "pcie", "pcie", "pcie", "pcie", "pcie"]


def link_by_pcie(hip, gpu, peer):
    hip.api.StandInLinkByPcie(gpu, peer)


def test_the_slowest_link_of_the_groups_chooses_the_table(host):
    four = host([[0, 1, 2, 3]])
    four.run(link_by_pcie, 0, 2)
    assert four.run(start) == [[]]
    [(within, _)] = four.run(sum_over, [[0, 1], [2, 3]])
    [(across, _)] = four.run(sum_over, [[0, 2], [1, 3]])
    assert "the xgmi table" in within.reason
    assert "the pcie table" in across.reason


def test_hidden_gpus_that_the_driver_does_not_list_count_as_pcie(host):
    for record, kernels in run_after_start(host([[0], [1]]), []):
        assert "the pcie table" in record.reason
        assert kernels == ["OneShotAllReduce Packets Exactly 2"]


def run_after_start(host, phrases):
    """Every process gives one warning with all the phrases, or none if there are none."""
    for messages in host.run(start):
        assert len(messages) == bool(phrases), messages
        assert all(phrase in messages[0] for phrase in phrases), messages
    return host.run(sum_over)


def test_ranks_that_share_a_gpu_are_warned_and_split_it(host):
    for record, kernels in run_after_start(host([[3], [3]]), ["the same GPU", address(3)]):
        assert "the shared table" in record.reason
        assert kernels == ["OneShotAllReduce Packets Exactly 2"]


def assert_falls_back(host, *phrases):
    for record, kernels in run_after_start(host, phrases):
        assert (record.algorithm, kernels) == ("jax.lax", [])
        assert "cannot write to each other" in record.reason


def drop_writes(hip, gpu, peer):
    hip.api.StandInDropWrites(gpu, peer)


@pytest.mark.parametrize("visible", [[[0, 1, 2, 3]], [[0, 1], [2, 3]]], ids=["1x4", "2x2"])
def test_a_pair_that_drops_writes_falls_back_and_the_others_do_not(host, visible):
    four = host(visible)
    four.run(drop_writes, 2, 1)
    assert_falls_back(four, f"GPU {address(2)} never arrived at process 0, GPU {address(1)}", "ACS")
    for (_, kernels), gpus in zip(four.run(sum_over, [[0, 2], [1, 3]]), visible, strict=True):
        assert kernels == ["OneShotAllReduce Packets Exactly 2"] * len(gpus)


def unlink(hip, gpu, peer):
    hip.api.StandInUnlink(gpu, peer)


def test_a_pair_with_no_link_falls_back(host):
    three = host([[0, 1, 2]])
    three.run(unlink, 0, 2)
    assert_falls_back(three, "Devices 0 and 2:", "no peer access")


def fail(hip, call, gpu, error):
    hip.fail(call, gpu, error)


@pytest.mark.parametrize(
    ("call", "error", "phrases"),
    [
        ("hipIpcGetMemHandle", INVALID_VALUE, ["exporting", "HSA_ENABLE_IPC_MODE_LEGACY"]),
        ("hipIpcOpenMemHandle", INVALID_VALUE, ["opening", "HSA_ENABLE_IPC_MODE_LEGACY"]),
        ("hipExtMallocWithFlags", OUT_OF_MEMORY, ["allocating", "out of memory"]),
    ],
    ids=["export", "open", "allocation"],
)
def test_a_failure_on_one_rank_makes_all_fall_back_with_the_cause(host, call, error, phrases):
    two = host([[0], [1]])
    two.run(fail, call, 1, error)
    assert_falls_back(two, f"failed on process 1, GPU {address(1)}: {call} failed", *phrases)


def test_a_build_for_another_architecture_falls_back_and_says_so(host):
    assert_falls_back(host([[0, 1]], architecture="gfx1100"), "this GPU's architecture")
