"""Where new work runs. `jax.default_device` can send it to the CPU while a card is present."""

import jax


def platform() -> str:
    chosen = jax.default_device.value
    return jax.default_backend() if chosen is None else str(getattr(chosen, "platform", chosen))


def device() -> jax.Device:
    chosen = jax.default_device.value
    if chosen is None:
        return jax.local_devices()[0]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen
