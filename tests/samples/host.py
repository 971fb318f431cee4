"""`spmd-asr` as tests start it, without work that each of their many short processes would repeat."""

import atexit
import gc
import os
import runpy
from types import SimpleNamespace


def run(prelude="", **names):
    gc.set_threshold(100_000)  # importing and tracing leave few cycles to collect
    atexit.register(gc.freeze)
    if hasattr(os, "SCHED_BATCH"):  # or Gloo's polling thread takes the core from the thread that it waits for
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        from jax._src import compiler

        # Only host 0 writes to the cache, and on CPUs each host has keys of its own, so the others would never hit.
        compiler.distributed = SimpleNamespace(global_state=SimpleNamespace(process_id=0, client=None))
    exec(prelude, names)
    runpy.run_module("spmd_asr", run_name="__main__")


if __name__ == "__main__":
    run()
