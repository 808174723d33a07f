"""The stand-in refuses what HIP forbids, and the interpreter notices what a GPU would punish."""

import ctypes
import dataclasses
import re

import pytest

from amd.cases import Case, check, lengthened
from amd.stand_in import build

FINE_GRAINED, UNCACHED = 1, 3
PAGE = 2 << 20


class IpcHandle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_byte * 64)]


class Dim3(ctypes.Structure):
    _fields_ = [(axis, ctypes.c_uint32) for axis in "xyz"]


def allocate(hip, device, flags=UNCACHED):
    pointer = ctypes.c_void_p()
    hip.api.hipSetDevice(device)
    hip.api.hipExtMallocWithFlags(ctypes.byref(pointer), ctypes.c_size_t(PAGE), flags)
    return pointer


def write_word(hip, symbol, address, *, stream=None, load=True):
    """Launches, on device 0, the kernel that writes one word."""
    entry = ctypes.c_void_p(hip.api.StandInEntry(symbol.encode()))
    hip.api.hipSetDevice(0)
    if load:
        assert hip.api.hipFuncGetAttributes(ctypes.create_string_buffer(256), entry) == 0
    arguments = (ctypes.c_uint64 * 2)(address, 42)
    pointers = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
    one = Dim3(1, 1, 1)
    error = hip.api.hipLaunchKernel(entry, one, one, pointers, ctypes.c_size_t(0), stream)
    return error or hip.api.hipStreamSynchronize(stream)


def write_to_a_peer(hip, symbol, flags=UNCACHED, enable=True, offset=0):
    address = allocate(hip, 1, flags).value + offset
    hip.api.hipSetDevice(0)
    if enable:
        hip.api.hipDeviceEnablePeerAccess(1, 0)
    return write_word(hip, symbol, address) or ctypes.c_uint64.from_address(address).value - 42


def write_without_peer_access(hip, symbol):
    return write_to_a_peer(hip, symbol, enable=False)


def write_to_cached_memory(hip, symbol):
    return write_to_a_peer(hip, symbol, FINE_GRAINED)


def write_past_the_end(hip, symbol):
    return write_to_a_peer(hip, symbol, offset=PAGE)


def write_to_freed_memory(hip, symbol):
    pointer = allocate(hip, 0)
    hip.api.hipFree(pointer)
    return write_word(hip, symbol, pointer.value)


def launch_on_the_wrong_device(hip, symbol):
    pointer = allocate(hip, 1)
    return write_word(hip, symbol, pointer.value, stream=hip.new_stream())


def launch_before_loading(hip, symbol):
    return write_word(hip, symbol, allocate(hip, 0).value, load=False)


def open_own_handle(hip, symbol):
    handle = IpcHandle()
    assert hip.api.hipIpcGetMemHandle(ctypes.byref(handle), allocate(hip, 0)) == 0
    return hip.api.hipIpcOpenMemHandle(ctypes.byref(ctypes.c_void_p()), handle, 1)


def allocate_during_capture(hip, symbol):
    with hip.capturing():
        return not allocate(hip, 0)


MISUSES = {
    write_without_peer_access: "a peer that was not enabled",
    write_to_cached_memory: "is not uncached",
    write_past_the_end: "past the end",
    write_to_freed_memory: "unmapped memory",
    launch_on_the_wrong_device: "another device",
    launch_before_loading: "would load its kernel",
    open_own_handle: "own handle",
    allocate_during_capture: "during a capture",
}


def attempt(hip, action, symbol):
    return action(hip, symbol), hip.take_violations()


@pytest.fixture
def write_symbol(kernels):
    return next(kernel.symbol for kernel in kernels if kernel.name == "WriteWord")


def test_a_proper_write_to_a_peer_arrives(host, write_symbol):
    assert host([[0, 1]]).run(attempt, write_to_a_peer, write_symbol) == [(0, [])]


@pytest.mark.parametrize("misuse", MISUSES, ids=lambda misuse: misuse.__name__)
def test_misuse_fails_and_is_reported(host, write_symbol, misuse):
    [(failed, [violation])] = host([[0, 1]]).run(attempt, misuse, write_symbol)
    assert failed
    assert MISUSES[misuse] in violation


def export_memory(hip):
    pointer, handle = allocate(hip, 0), IpcHandle()
    assert hip.api.hipIpcGetMemHandle(ctypes.byref(handle), pointer) == 0
    return pointer.value, bytes(handle)


def open_the_others(hip, exports):
    pointer, handle = ctypes.c_void_p(), IpcHandle.from_buffer_copy(exports[1 - hip.gpus[0]][1])
    return hip.api.hipIpcOpenMemHandle(ctypes.byref(pointer), handle, 1)


def free_own(hip, exports):
    return hip.api.hipFree(ctypes.c_void_p(exports[hip.gpus[0]][0]))


def test_a_handle_is_opened_once_and_closed_before_its_memory_is_freed(host):
    two = host([[0], [1]])
    exports = two.run(export_memory)
    assert two.run(open_the_others, exports) == [0, 0]
    for misuse, phrase in ((open_the_others, "opened that handle before"), (free_own, "still has")):
        for failed, [violation] in two.run(attempt, misuse, exports):
            assert failed
            assert phrase in violation


def trace(hip, seed):
    check(hip, [Case("psum", "two_shot_packets", 3, "float32", (4, 256))] * 3, [seed])
    return hip.api.StandInTrace()


def test_the_seed_decides_the_interleaving(host):
    three = host([[0, 1, 2]])
    first, other, again = (three.run(trace, seed) for seed in (1, 2, 1))
    assert first == again != other


def check_long(hip, case):
    check(hip, [lengthened(hip, case)], range(4))


def altered(kernels, name, pattern, replacement):
    """All kernels for gfx942, with some instructions of one replaced."""
    for kernel in kernels:
        if kernel.architecture == "gfx942" and kernel.name == name:
            instructions = []
            for old in kernel.instructions:
                text = re.sub(pattern, replacement, f"{old.opcode} {old.operands}")
                instructions.append(type(old)(old.address, *text.split(" ", 1)))
            assert instructions != kernel.instructions
            yield dataclasses.replace(kernel, instructions=instructions)
        elif kernel.architecture == "gfx942":
            yield kernel


@pytest.mark.parametrize(
    ("pattern", "replacement", "symptom"),
    [
        ("buffer_wbl2 .*", "s_nop 0", "wrong bits"),
        (r"vmcnt\(0\)", "vmcnt(1)", "wrong bits"),
        ("buffer_inv .*", "s_nop 0", "wrong bits"),
        ("s_barrier ", "s_nop 0", "wrong bits|waited|met a different call"),
        ("s_memrealtime", "s_memtime", "unknown instructions"),
        ("(global_store_dwordx4 .*)", r"\1 nt", "unknown instructions"),
    ],
    ids=["no write-back", "no wait", "no acquire", "no barrier", "an opcode", "a modifier"],
)
def test_altered_machine_code_fails(host, kernels, tmp_path, pattern, replacement, symptom):
    case = Case("all_gather", "bulk", 2, "int32", (1, 256))
    listings = build.write_listings(altered(kernels, case.kernel, pattern, replacement), tmp_path)
    with pytest.raises(AssertionError, match=symptom):
        host([[0, 1]], listings=listings).run(check_long, case)
