class CollectiveError(RuntimeError):
    """A collective has failed, or the ranks are not set up to run it."""

    __module__ = "jax_rocm_ar"
