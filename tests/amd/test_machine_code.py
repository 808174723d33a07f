"""The machine code of the installed HIP build obeys the rules, whichever compiler made it."""

import dataclasses
import os

import pytest
from support import python

from amd.machine_code import __main__ as command
from amd.machine_code import rules


def test_every_kernel_obeys_every_rule(kernels):
    """With a user's own compiler, the command reports the rules of speed as notes."""
    excused = set() if os.environ.get("JRA_REQUIRE_HIP") else rules.SPEED_RULES
    broken = {
        f"{kernel.architecture} {kernel.name}": found
        for kernel in kernels
        if (found := rules.violations(kernel)).keys() - excused
    }
    assert not broken, "\n".join(f"{name}: {found}" for name, found in broken.items())


def test_every_architecture_has_the_same_kernels(kernels):
    built = {kernel.architecture for kernel in kernels}
    if os.environ.get("JRA_REQUIRE_HIP"):
        assert built == set(rules.ARCHITECTURES)
    names = [sorted(k.name for k in kernels if k.architecture == each) for each in built]
    assert all(these == names[0] for these in names)
    assert set(rules.SET_UP_KERNELS) < set(names[0])


@pytest.mark.parametrize(
    ("resource", "verdict", "status"), [("sgpr_spill_count", "note", 0), ("vgpr_count", "FAIL", 1)]
)
def test_command_fails_only_for_rules_of_correctness(
    kernels, monkeypatch, capsys, resource, verdict, status
):
    kernel = dataclasses.replace(kernels[0], resources=kernels[0].resources | {resource: 300})
    monkeypatch.setattr(command, "read_kernels", lambda binary, tools: [kernel])
    monkeypatch.setattr("sys.argv", ["machine_code"])
    assert command.main() == status
    assert capsys.readouterr().out.startswith(verdict)


def test_command_refuses_a_file_without_kernels(llvm_tools, tmp_path):
    (tmp_path / "empty.so").touch()
    result = python("-m", "amd.machine_code", tmp_path / "empty.so", check=False)
    assert result.returncode == 1
    assert "holds no AMD kernels" in result.stderr
