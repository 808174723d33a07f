"""doctor's check of the operations with graphs on. Its arguments are the devices and a timeout."""

import argparse
import dataclasses
import json
import sys

from jax_rocm_ar.cli import _baselines, _doctor, _ranks

if __name__ == "__main__":
    arguments = argparse.Namespace(devices=int(sys.argv[1]), timeout=float(sys.argv[2]))
    _ranks.request_cpu_devices(arguments, spare_threads=True)
    findings = _doctor.check_operations(arguments, _baselines.ALL_IN_GRAPHS)
    print(json.dumps([dataclasses.astuple(finding) for finding in findings]))
