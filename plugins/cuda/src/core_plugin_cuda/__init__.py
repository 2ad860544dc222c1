"""The backend for NVIDIA GPUs. Discovery imports this module, so it loads no torch."""

from core.plugin import Backend, Rank, hookimpl
from core_gpu_kernels.detection import Detector
from core_gpu_kernels.placement import nccl_environment, visible_devices

DETECTOR = Detector(
    build="CUDA",
    module="cuda",
    device_files=("/dev/nvidiactl", "/dev/dxg", "/dev/nvmap"),  # The last two: WSL and Jetson.
    variables="CUDA_VISIBLE_DEVICES",
)


def environment(rank: Rank) -> dict[str, str]:
    variables = nccl_environment(rank)
    if rank.devices:
        variables["CUDA_VISIBLE_DEVICES"] = visible_devices(rank)
    return variables


@hookimpl
def core_backend() -> Backend:
    return Backend(
        name="cuda",
        api=1,
        probe=DETECTOR.probe,
        device_count=DETECTOR.count,
        worker="core_plugin_cuda.parts:CudaWorker",
        attention="core_plugin_cuda.parts:CudaAttention",
        generator="core_plugin_cuda.parts:CudaGenerator",
        communicator="core_plugin_cuda.parts:CudaCommunicator",
        environment=environment,
        ray_resource="GPU",
    )
