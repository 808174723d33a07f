"""Optimises and compiles LLVM IR with AMD's own LLVM, which its wheels offer only as a C library.

    python amd_llvm.py LIBRARY ARCHITECTURE SOURCE.ll RESULT.o

It is a program, since LLVM's options are global and its errors end the process.
"""

import ctypes
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_TRIPLE = b"amdgcn-amd-amdhsa"
# What Clang passes on for HIP, and what cmake/toolchains.cmake adds.
_OPTIONS = [b"amd_llvm", b"-amdgpu-internalize-symbols", b"-disable-machine-licm"]
_AGGRESSIVE, _POSITION_INDEPENDENT, _DEFAULT_CODE_MODEL, _OBJECT_FILE = 3, 2, 0, 1


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=60).stdout


def _load_stubs_of_sysdeps(library: Path) -> None:
    """ROCm 10 links to compression libraries of its own, which the wheel lacks and we never use."""
    names = re.findall(r"\[(librocm_sysdeps_\S+)\]", _output("readelf", "--dynamic", library))
    wanted = re.findall(r" U (\w+)@(AMDROCM_SYSDEPS\S+)", _output("nm", "--dynamic", library))
    with tempfile.TemporaryDirectory() as folder:
        source, script = Path(folder, "stubs.c"), Path(folder, "versions")
        source.write_text(
            "".join(f"void {name}() {{ __builtin_abort(); }}\n" for name, _ in wanted)
        )
        script.write_text("".join(f"{v} {{ global: *; }};" for v in {v for _, v in wanted}))
        for name in names:
            options = f"-Wl,-soname,{name},--version-script,{script}"
            _output("cc", "-shared", "-fPIC", options, source, "-o", Path(folder, name))
            ctypes.CDLL(f"{folder}/{name}")


class _Llvm:
    def __init__(self, library: Path) -> None:
        _load_stubs_of_sysdeps(library)
        self._api = ctypes.CDLL(str(library))

    def __getattr__(self, name: str):
        """A function that returns a pointer, or nothing."""
        function = getattr(self._api, f"LLVM{name}")
        function.restype = ctypes.c_void_p
        return lambda *arguments: ctypes.c_void_p(function(*arguments))

    def attempt(self, name: str, *arguments: object) -> None:
        """Calls a function that gives a status, and a message through one more argument."""
        message = ctypes.c_char_p()
        if getattr(self._api, f"LLVM{name}")(*arguments, ctypes.byref(message)):
            sys.exit(f"{name}: {message.value.decode()}")


def compile_ir(library: Path, architecture: str, source: Path, result: Path) -> None:
    llvm = _Llvm(library)
    for component in ("TargetInfo", "Target", "TargetMC", "AsmParser", "AsmPrinter"):
        getattr(llvm, f"InitializeAMDGPU{component}")()
    llvm.ParseCommandLineOptions(len(_OPTIONS), (ctypes.c_char_p * len(_OPTIONS))(*_OPTIONS), None)

    # ROCm 7's LLVM is older than that attribute, which only permits more optimisation.
    text = source.read_bytes().replace(b" nocreateundeforpoison", b"")
    # The names of features differ between versions. The architecture implies them all.
    text = re.sub(rb' "target-features"="[^"]*"', b"", text)
    buffer = llvm.CreateMemoryBufferWithMemoryRangeCopy(text, ctypes.c_size_t(len(text)), b"")
    module, target = ctypes.c_void_p(), ctypes.c_void_p()
    llvm.attempt("ParseIRInContext", llvm.ContextCreate(), buffer, ctypes.byref(module))
    llvm.attempt("GetTargetFromTriple", _TRIPLE, ctypes.byref(target))
    settings = (_AGGRESSIVE, _POSITION_INDEPENDENT, _DEFAULT_CODE_MODEL)
    machine = llvm.CreateTargetMachine(target, _TRIPLE, architecture.encode(), b"", *settings)
    llvm.SetModuleDataLayout(module, llvm.CreateTargetDataLayout(machine))

    like_clang = llvm.CreatePassBuilderOptions()
    llvm.PassBuilderOptionsSetSLPVectorization(like_clang, True)
    if llvm.RunPasses(module, b"default<O3>", machine, like_clang):
        sys.exit(f"LLVM cannot optimise {source}.")
    llvm.attempt("TargetMachineEmitToFile", machine, module, bytes(result), _OBJECT_FILE)


if __name__ == "__main__":
    compile_ir(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
