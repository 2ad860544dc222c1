"""AWS Inferentia2 and Trainium, natively or through torch-xla. Importing this loads no torch."""

from core.plugin import Backend, hookimpl
from core_plugin_neuron import host

__all__ = ["core_backend"]

NATIVE = "native.worker:NativeWorker", "native.communicator:NativeCommunicator"
XLA = "worker:NeuronWorker", "communicator:create_communicator"


@hookimpl
def core_backend() -> Backend:
    worker, communicator = NATIVE if host.native() else XLA
    return Backend(
        name="neuron",
        api=1,
        probe=host.probe,
        device_count=host.core_count,
        priority=-1 if host.dry_run() else 50,  # `device="auto"` prefers the real CPU plugin.
        worker=f"{__name__}.{worker}",
        attention="core_plugin_neuron.attention:NeuronAttention",
        generator="core_plugin_neuron.generator:create_generator",
        communicator=f"{__name__}.{communicator}",
        environment=host.rank_environment,
        ray_resource="neuron_cores",
    )
