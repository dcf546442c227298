import dataclasses

import jax
import pytest

from gzero_jax.engine import compilation_cache
from gzero_jax.engine.emulation import emulated_hardware


@pytest.mark.parametrize(("platform", "chip", "is_cached"), [("tpu", 0, True), ("tpu", 1, False), ("gpu", 1, True)])
def test_a_tpu_program_without_chip_0_is_never_cached(platform, chip, is_cached):
    hardware, device = dataclasses.replace(emulated_hardware("h100-1"), platform=platform), jax.devices()[chip]
    events = []

    def listen(event, **_):
        events.append(event)

    def asks_the_cache():
        events.clear()
        jax.jit(lambda x: x + 1).lower(jax.device_put(1.0, device)).compile()
        return "/jax/compilation_cache/compile_requests_use_cache" in events

    jax.monitoring.register_event_listener(listen)
    try:
        assert asks_the_cache()
        with compilation_cache.compiling_for(hardware, [device]):
            assert asks_the_cache() == is_cached
        assert asks_the_cache()
    finally:
        jax.monitoring.unregister_event_listener(listen)
