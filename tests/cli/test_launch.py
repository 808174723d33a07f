"""`launch` runs a script as `python` would, and leaves nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import TESTS, launch

SCRIPT = TESTS / "scripts" / "launched.py"
ON_CPU = {"JAX_PLATFORMS": "cpu"}


@contextlib.contextmanager
def started(scenario, *options):
    """The job, in a group of its own as in a terminal, and what each rank said once ready."""
    with_ctrl_c = ["env", "--default-signal=INT"]  # A job in the background would ignore it.
    command = [
        *with_ctrl_c,
        sys.executable,
        "-P",
        "-m",
        "jax_rocm_ar",
        "launch",
        "-n",
        "2",
        *options,
    ]
    with subprocess.Popen(
        [*command, SCRIPT, scenario],
        env={**os.environ, **ON_CPU},
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as job:
        try:
            ready = (line.split()[1:] for line in job.stdout if line.startswith("ready"))
            yield job, [next(ready), next(ready)]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def test_passes_arguments_as_they_are(tmp_path):
    script = tmp_path / "a script.py"
    script.write_text("import os, sys; os.write(1, f'{__name__} {sys.argv[1:]}\\n'.encode())")
    arguments = ["-n", "$(echo hi); x", "--help"]
    assert launch(2, script, *arguments).stdout.count(f"__main__ {arguments}") == 2


WRITES_AND_ENDS = """
import atexit, pickle, sys, jax

class Progress:
    pass

def end():  # It puts the module's globals into a cycle.
    sys.exit(int(sys.argv[2]))

log = open(f"{sys.argv[1]}/{jax.process_index()}", "w")
log.write("written")
atexit.register(lambda: log.write(f" and {len(pickle.dumps(Progress())) > 0}"))
end()
"""


@pytest.mark.parametrize(("form", "status"), [("file", 3), ("folder", 3), ("module", 0)])
def test_script_stays_the_main_module_until_its_files_are_flushed(tmp_path, form, status):
    script = tmp_path / "job" / "__main__.py"
    script.parent.mkdir()
    script.write_text(WRITES_AND_ENDS)
    name = {"file": [script], "folder": [script.parent], "module": ["-m", "job"]}[form]
    assert launch(2, *name, tmp_path, status, check=False, cwd=tmp_path).returncode == status
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["written and True"] * 2


def test_names_a_missing_script():
    result = launch(2, "missing.py", check=False)
    assert result.returncode == 2 and "there is no script 'missing.py'" in result.stderr


def test_script_may_initialize_again_but_not_differently():
    output = launch(2, SCRIPT, "initializes", env=ON_CPU).stdout
    assert output.count("sum 2.0") == output.count("with num_processes=5, but `launch` has") == 2


def test_every_rank_cleans_up_however_it_and_the_others_end(tmp_path):
    """Each takes longer for that than the grace."""
    result = launch(3, "--grace", 0.5, SCRIPT, "cleans_up", tmp_path, env=ON_CPU, check=False)
    assert result.returncode in (1, 3) and "ZeroDivisionError" in result.stderr
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["started, saved"] * 3


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killing_it_ends_the_ranks_and_their_children(number):
    with started("has_children", "--grace", "0.2") as (job, pids):
        job.send_signal(number)
        job.stdout.read()  # They all hold it open.
        assert job.wait() != 0
        while any(Path("/proc", pid).exists() for each in pids for pid in each):
            time.sleep(0.05)


@pytest.mark.parametrize("send", [os.killpg, os.kill])
def test_ctrl_c_waits_for_a_handler_that_saves(send):
    with started("first_saves_on_ctrl_c", "--grace", "0.2") as (job, _):
        send(job.pid, signal.SIGINT)
        assert job.stdout.read() == "saved\n" and job.wait() == 130


def test_second_ctrl_c_ends_the_ranks():
    with started("ignores_ctrl_c", "--grace", "0.2") as (job, _):
        os.killpg(job.pid, signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(1.5)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait() == 130


def test_suspension_does_not_count_against_the_timeout():
    with started("second_is_late") as (job, _):
        time.sleep(0.2)
        os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(4)
        os.killpg(job.pid, signal.SIGCONT)
        assert job.stdout.read() == "sum 2.0\n" * 2 and job.wait() == 0
