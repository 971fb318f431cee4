"""Keeps compiled programs on disk, so that a restart does not compile again."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def use_compilation_cache(setting: str | bool) -> None:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    default = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(user_cache / "spmd_asr" / "jax")
    folder = setting if isinstance(setting, str) else default if setting else None
    if folder != jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()
