import sys

from jax_rocm_ar.cli import main

sys.exit(main())
