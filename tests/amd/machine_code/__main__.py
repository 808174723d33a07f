"""Checks every kernel of a HIP build. With tests/ on PYTHONPATH: python -m amd.machine_code"""

import argparse
import collections
import sys
from pathlib import Path

from amd.machine_code import locations, rules
from amd.machine_code.kernels import read_kernels


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", nargs="?", type=Path, help="default: the installed extension")
    parser.add_argument("--tools", type=Path, help="the folder with llvm-objdump and llvm-readelf")
    arguments = parser.parse_args()
    binary = arguments.binary or locations.installed_extension()
    if not binary:
        sys.exit("No HIP backend is installed. Build it with `JRA_HIP=ON pip install .`.")
    tools = arguments.tools or locations.llvm_tools()
    if not tools:
        sys.exit("ROCm's llvm-objdump and llvm-readelf were not found. Set ROCM_PATH.")

    try:
        kernels = read_kernels(binary, tools)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    verdicts = collections.Counter()
    for kernel in kernels:
        found = rules.violations(kernel)
        verdict = "FAIL" if found.keys() - rules.SPEED_RULES else "note" if found else "ok"
        verdicts[verdict] += 1
        print(
            f"{verdict:4} {kernel.architecture} {kernel.name}: "
            f"{len(kernel.instructions)} instructions, {kernel.resources['vgpr_count']} VGPRs"
        )
        for rule, problems in found.items():
            print(*(f"       {rule}: {problem}" for problem in problems), sep="\n")
    print(f"{verdicts['ok']} of {len(kernels)} kernels pass {len(rules.RULES)} rules.")
    if verdicts["note"]:
        print(f"{verdicts['note']} break only rules of speed, and give right results.")
    return int(verdicts["FAIL"] > 0)


if __name__ == "__main__":
    sys.exit(main())
