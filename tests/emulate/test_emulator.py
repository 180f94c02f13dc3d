"""The emulator runs kernels as the PTX manual says, and each of its checks can fail."""

import re

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from tests import emulate
from tests.emulate import client, modules, ptxas
from tests.emulate.translate import Untranslatable

pytestmark = pytest.mark.usefixtures("emulator", "driver_context")

BARRIER = "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)"


def compile_kernel(body, name="kernel", attributes=""):
    """The IR and PTX of a kernel of `%x`, `%y` and `%n`. `%t` is the thread's number, and `%xt`,
    `%yt` and `%st` point at that word of `%x`, `%y` and the shared memory."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(f"""
        target triple = "nvptx64-nvidia-cuda"
        @shared = external addrspace(3) global [0 x i8], align 16
        define ptx_kernel void @{name}(ptr %x, ptr %y, i64 %n) {attributes} {{
          %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
          %xt = getelementptr i32, ptr %x, i32 %t
          %yt = getelementptr i32, ptr %y, i32 %t
          %st = getelementptr i32, ptr addrspace(3) @shared, i32 %t
          {body}
          ret void
        }}""")
    machine = llvm.Target.from_triple(module.triple).create_target_machine("sm_80")
    return str(module), machine.emit_assembly(module)


def kernel(body, **options):
    llvm_ir, ptx = compile_kernel(body, **options)
    modules.admit(llvm_ir, ptx)
    return client.load(ptx, "kernel")


def run(body, count=32, n=0, **options):
    """What the kernel leaves in `%y`, when `%x` counts from 0."""
    x, y = np.arange(count, dtype=np.int32), np.zeros(count, np.int32)
    client.run(kernel(body), x, y, n, **{"threads": count, "shared_bytes": 4 * count} | options)
    return y


@pytest.fixture
def faults(capfd):
    def check(error, message, body, **options):
        with pytest.raises(client.DriverError, match=error):
            run(body, **options)
        assert re.search(message, capfd.readouterr().err)
        with pytest.raises(client.DriverError, match=error):  # It is sticky.
            client.get("cuMemAlloc_v2", 4)
        emulate.driver().emulator_recover()

    return check


def test_every_block_runs_once_and_not_in_order():
    body = """
        %b = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
        %turn = atomicrmw add ptr %x, i32 1 monotonic
        %yb = getelementptr i32, ptr %y, i32 %b
        store i32 %turn, ptr %yb"""
    orders = [run(body, blocks=32, threads=1).tolist() for _ in range(4)]
    assert all(sorted(order) == list(range(32)) for order in orders)
    assert len(set(map(tuple, orders))) > 1


def reverse(barrier):
    return f"""
        %v = load i32, ptr %xt
        store i32 %v, ptr addrspace(3) %st
        {barrier}
        %other = sub i32 127, %t
        %generic = addrspacecast ptr addrspace(3) @shared to ptr
        %from = getelementptr i32, ptr %generic, i32 %other
        %w = load i32, ptr %from
        store i32 %w, ptr %yt"""


def test_a_missing_barrier_gives_poison():
    assert run(reverse(BARRIER), 128).tolist() == list(range(128))[::-1]
    assert (run(reverse(""), 128) == -1).sum() == 64
    warp_only = "call void @llvm.nvvm.bar.warp.sync(i32 -1)"
    assert (run(reverse(warp_only), 128) == -1).sum() == 64


LOAD_AT_N = """
    %at = getelementptr i8, ptr %x, i64 %n
    %v = load <4 x i32>, ptr %at, align {}
    store <4 x i32> %v, ptr %y, align 16"""


def test_global_accesses_are_checked(faults):
    assert run(LOAD_AT_N.format(16), n=112)[:4].tolist() == [28, 29, 30, 31]
    assert run(LOAD_AT_N.format(4), n=4)[:4].tolist() == [1, 2, 3, 4]
    faults("MISALIGNED_ADDRESS", "16 bytes .* multiple of 16", LOAD_AT_N.format(16), n=8)
    faults("ILLEGAL_ADDRESS", "16 bytes at offset 116 of 128", LOAD_AT_N.format(4), n=116)
    faults("ILLEGAL_ADDRESS", "at offset -4 of 128", LOAD_AT_N.format(4), n=-4)


def test_shared_memory_ends_where_the_launch_says(faults):
    message = "thread 127: .* 508 bytes of shared memory"
    faults("ILLEGAL_ADDRESS", message, reverse(BARRIER), count=128, shared_bytes=508)


def test_a_kernel_cannot_read_host_or_freed_memory(faults):
    body = "%p = inttoptr i64 %n to ptr\n%v = load i32, ptr %p\nstore i32 %v, ptr %y"
    host = np.zeros(1, np.int32)
    faults("ILLEGAL_ADDRESS", "not a device address", body, n=host.ctypes.data)
    client.call("cuMemFree_v2", address := client.upload(host))
    faults("ILLEGAL_ADDRESS", "freed memory", body, n=address)


def test_block_transfers_are_checked(faults):
    body = "call void @llvm.memcpy.p0.p0.i64(ptr align 4 %y, ptr align 4 %x, i64 %n, i1 false)"
    assert run(body, n=128).tolist() == list(range(32))
    faults("ILLEGAL_ADDRESS", "132 bytes at offset 0", body, n=132)


def test_gathers_are_checked(faults):
    body = """
        %offsets = insertelement <3 x i64> <i64 5, i64 999, i64 0>, i64 %n, i32 2
        %pointers = getelementptr i32, ptr %x, <3 x i64> %offsets
        %v = call <3 x i32> @llvm.masked.gather.v3i32.v3p0(
            <3 x ptr> align 4 %pointers, <3 x i1> <i1 1, i1 0, i1 1>, <3 x i32> splat (i32 7))
        store <3 x i32> %v, ptr %y"""
    assert run(body, n=31)[:4].tolist() == [5, 7, 31, 0]
    faults("ILLEGAL_ADDRESS", "4 bytes at offset 128", body, n=32)


def test_division_by_zero_is_a_fault_and_no_crash(faults):
    body = "%q = sdiv i64 100, %n\nstore i64 %q, ptr %y"
    assert run(body, n=7)[0] == 14
    faults("ILLEGAL_INSTRUCTION", "division by zero", body)


def below(limit, then, otherwise=""):
    return f"""
        %low = icmp slt i32 %t, {limit}
        br i1 %low, label %then, label %else
        then: {then}
        br label %end
        else: {otherwise}
        br label %end
        end:"""


def shuffle(mode, b, c, mask=-1):
    return f"""
        %r = call i32 @llvm.nvvm.shfl.sync.{mode}.i32(i32 {mask}, i32 %t, i32 {b}, i32 {c})
        store i32 %r, ptr %yt"""


def test_barriers_and_warp_operations_need_all_their_threads(faults):
    error = "ILLEGAL_INSTRUCTION"
    faults(error, "thread 32 never reaches this barrier", below(32, BARRIER), count=64)
    faults(error, "thread 5 never reaches this barrier", below(5, BARRIER, BARRIER))
    faults(error, "lanes 0xffff0000 never reach", below(16, shuffle("bfly", 1, 31)))
    faults(error, "not in its mask", shuffle("bfly", 1, 31, mask=0xFFFF))
    half = run(below(16, shuffle("idx", 20, 31, mask=0xFFFF)))
    assert half.tolist() == [-1] * 16 + [0] * 16


@pytest.mark.parametrize(
    ("mode", "b", "c", "source"),
    [
        ("bfly", 5, 31, lambda lane: lane ^ 5),
        ("idx", 7, 31, lambda lane: 7),
        ("idx", 1, 0x181F, lambda lane: lane // 8 * 8 + 1),
        ("down", 3, 31, lambda lane: lane + 3 if lane < 29 else lane),
        ("up", 2, 0x1000, lambda lane: lane - 2 if lane % 16 >= 2 else lane),
    ],
)
def test_shuffles(mode, b, c, source):
    assert run(shuffle(mode, b, c), 64).tolist() == [
        t // 32 * 32 + source(t % 32) for t in range(64)
    ]


@pytest.mark.parametrize(
    ("mode", "type", "answers"),
    [("ballot", "i32", [-1, 7, 0]), ("any", "i1", [1, 1, 0]), ("all", "i1", [1, 0, 0])],
)
def test_votes(mode, type, answers):
    body = f"""
        %low = icmp slt i32 %t, 35
        %r = call {type} @llvm.nvvm.vote.{mode}.sync(i32 -1, i1 %low)
        store {type} %r, ptr %yt"""
    assert run(body, 96).tolist() == np.repeat(answers, 32).tolist()


COMMIT = "call void @llvm.nvvm.cp.async.commit.group()\n"
WAIT = "call void @llvm.nvvm.cp.async.wait.group(i32 {})\n"


@pytest.mark.parametrize(
    ("source_size", "then", "last"),
    [
        (4, COMMIT + WAIT.format(0), 31),
        (0, COMMIT + WAIT.format(0), 0),
        (4, COMMIT + COMMIT + WAIT.format(1), 31),
        (4, "call void @llvm.nvvm.cp.async.wait.all()", 31),
        (4, COMMIT + BARRIER, -1),
        (4, COMMIT + WAIT.format(1), -1),
        (4, WAIT.format(0), -1),
    ],
    ids=["waited", "zeros", "older group", "all", "no wait", "newest group", "no commit"],
)
def test_an_asynchronous_copy_shows_only_after_its_wait(source_size, then, last):
    body = f"""
        store i32 7, ptr addrspace(3) %st
        %from = addrspacecast ptr %xt to ptr addrspace(1)
        call void @llvm.nvvm.cp.async.ca.shared.global.4.s(
            ptr addrspace(3) %st, ptr addrspace(1) %from, i32 {source_size})
        {then}
        %v = load i32, ptr addrspace(3) %st
        store i32 %v, ptr %yt"""
    assert run(body)[-1] == last


def test_an_asynchronous_copy_must_be_aligned_to_its_size(faults):
    body = """
        %at = getelementptr i8, ptr %x, i64 %n
        %from = addrspacecast ptr %at to ptr addrspace(1)
        call void @llvm.nvvm.cp.async.cg.shared.global.16(
            ptr addrspace(3) @shared, ptr addrspace(1) %from)"""
    run(body, n=16)
    faults("MISALIGNED_ADDRESS", "multiple of 16", body, n=4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_tensor_cores_multiply_what_ldmatrix_loads(dtype):
    """The usual idiom: row-major A by ldmatrix.x4, and row-major B by ldmatrix.x2.trans."""
    word, suffix = ("<2 x half>", "f32.f32") if dtype == np.float16 else ("i32", "bf16")
    registers = [("a", 4, n) for n in range(4)] + [("b", 2, n) for n in range(2)]
    struct = {count: "{" + ", ".join(["i32"] * count) + "}" for count in (2, 4)}
    unpacked = "\n".join(
        f"%{m}{n}.bits = extractvalue {struct[count]} %{m}, {n}\n"
        f"%{m}{n} = bitcast i32 %{m}{n}.bits to {word}"
        for m, count, n in registers
    )
    operands = ", ".join([f"{word} %{m}{n}" for m, _, n in registers] + ["float 1.0"] * 4)
    results = "{float, float, float, float}"
    stores = "\n".join(
        f"%d{n} = extractvalue {results} %d, {n}\n"
        f"%y{n} = getelementptr [32 x [2 x float]], ptr %y, i32 {n // 2}, i32 %t, i32 {n % 2}\n"
        f"store float %d{n}, ptr %y{n}"
        for n in range(4)
    )
    body = f"""
        call void @llvm.memcpy.p3.p0.i64(ptr addrspace(3) @shared, ptr %x, i64 768, i1 false)
        {BARRIER}
        %row = urem i32 %t, 16
        %side = udiv i32 %t, 16
        %pa = getelementptr [2 x [8 x half]], ptr addrspace(3) @shared, i32 %row, i32 %side
        %pb = getelementptr [32 x [8 x half]], ptr addrspace(3) @shared, i32 1, i32 %t
        %a = call {struct[4]} @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16(ptr addrspace(3) %pa)
        %b = call {struct[2]} @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x2.trans.b16(
            ptr addrspace(3) %pb)
        {unpacked}
        %d = call {results} @llvm.nvvm.mma.m16n8k16.row.col.{suffix}({operands})
        {stores}"""
    x = np.random.default_rng(0).integers(-9, 9, 16 * 24).astype(np.float32)
    y = np.zeros((16, 8), np.float32)
    client.run(kernel(body), x.astype(dtype), y, 0, shared_bytes=768)
    np.testing.assert_array_equal(y, x[:256].reshape(16, 16) @ x[256:].reshape(16, 8) + 1)


def test_ldmatrix_needs_aligned_rows_and_a_whole_warp(faults):
    body = "%r = call i32 @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x1.b16(ptr addrspace(3) %st)"
    faults("MISALIGNED_ADDRESS", "multiple of 16", body)
    faults("ILLEGAL_INSTRUCTION", "whole warp", body, count=16)


@pytest.mark.parametrize(
    "options",
    [
        {"blocks": 0},
        {"blocks": 2**31},
        {"threads": 0},
        {"threads": 257},
        {"shared_bytes": 48 * 1024 + 1},
    ],
)
def test_launch_limits(options):
    function = kernel("", attributes='"nvvm.maxntid"="256"')
    client.run(function, 0, 0, 0, threads=256, shared_bytes=48 * 1024)
    with pytest.raises(client.DriverError, match="INVALID_VALUE"):
        client.launch(function, 0, 0, 0, **options)


def test_more_shared_memory_needs_opting_in(emulator):
    function = kernel("")
    client.call("cuFuncSetAttribute", function, 8, 163 * 1024)
    client.run(function, 0, 0, 0, shared_bytes=163 * 1024)
    emulator.capability = 86
    with pytest.raises(client.DriverError, match="INVALID_VALUE"):
        client.call("cuFuncSetAttribute", function, 8, 100 * 1024)


def test_an_unknown_intrinsic_is_refused():
    with pytest.raises(Untranslatable, match=r"llvm\.nvvm\.read\.ptx\.sreg\.smid"):
        kernel("%r = call i32 @llvm.nvvm.read.ptx.sreg.smid()\nstore i32 %r, ptr %y")


def test_ptxas_refuses_bad_ptx_and_reports_spills():
    loads = [f"%v{n} = load volatile i32, ptr %xt" for n in range(64)]
    stores = [f"store volatile i32 %v{n}, ptr %yt" for n in range(64)]
    _, ptx = compile_kernel("\n".join(loads + stores), "matmul_0", '"nvvm.maxnreg"="32"')
    with pytest.raises(AssertionError, match=r"matmul_0 spills .* sm_80; .* sm_90"):
        ptxas.check(ptx)
    ptxas.assert_no_spills({"sm_80": {"loop_0": ptxas.assemble(ptx, "sm_80")["matmul_0"]}})
    with pytest.raises(AssertionError, match="ptxas refuses"):
        ptxas.check(ptx.replace("ret;", "retire;"))
