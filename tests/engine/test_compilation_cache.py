import jax
import pytest
from jax._src import compiler

from tests.commands import cli


@pytest.mark.slow
@pytest.mark.optimised
def test_on_a_tpu_only_programs_of_the_whole_slice_use_the_cache(talker, tmp_path, monkeypatch):
    """Those are the same on every host, so it does not matter which chips the process that writes them owns."""
    devices, compile_or_get = {}, compiler.compile_or_get_cached

    def record(backend, module, on, *arguments, **keywords):
        if jax.config.values["jax_enable_compilation_cache"]:
            devices[str(module.operation.attributes["sym_name"])] = on.size
        return compile_or_get(backend, module, on, *arguments, **keywords)

    monkeypatch.setattr(compiler, "compile_or_get_cached", record)
    jax.clear_caches()
    small = "--num_questions=4", "--solver_max_tokens=8", "--pct_high=100", "--dpo_max_steps=1"
    assert cli.run(talker, tmp_path, "--emulate=v5litepod-4", "--dtype=auto", *small).status == 0
    assert devices.keys() >= {'"jit_decode"', '"jit_add_gradient"'}
    assert {name for name, count in devices.items() if count != 4} == set()
