"""Which build of an engine this machine's driver can run."""


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or `None` with no working NVIDIA GPU."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            if not pynvml.nvmlDeviceGetCount():
                return None
            version: int = pynvml.nvmlSystemGetCudaDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    return version // 1000, version % 1000 // 10
