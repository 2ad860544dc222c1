"""NCCL and XCCL: collectives that take only device tensors, and that graphs capture. Over gloo."""

from torch import distributed

from core_gpu_kernels import detection

_real = {
    name: getattr(distributed, name)
    for name in ("init_process_group", "all_reduce", "all_gather", "send", "recv")
}


def collectives(device, wanted_backend, capturable):
    """By name, what to put in `torch.distributed`."""

    watched = []
    """The collectives that torch's watchdog may still poll, which spoils a capture on HIP."""

    def init_process_group(backend, **options):
        distributed.ProcessGroup._wait_for_pending_works = lambda group: watched.clear()
        assert backend == wanted_backend, f"This torch has no backend {backend!r}"
        _real["init_process_group"]("gloo", **options)

    def on_device(name, capturable):
        def on_host(*args, **kwargs):
            if not device.capturing:
                _real[name](*args, **kwargs)

        def collective(*args, **kwargs):
            assert capturable or not device.capturing, f"{name} cannot be captured"
            if not device.capturing:
                watched.append(name)
            elif detection.torch_build() == "ROCm":
                assert not watched, "hipErrorCapturedEvent"
            device.launch(on_host, *args, **kwargs)

        return collective

    return {
        "init_process_group": init_process_group,
        "is_xccl_available": lambda: wanted_backend == "xccl",
        **{name: on_device(name, capturable) for name in ("all_reduce", "all_gather")},
        **{name: on_device(name, False) for name in ("send", "recv")},
    }
