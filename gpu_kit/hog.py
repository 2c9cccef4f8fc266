"""Another program on the card: `hog.py BYTES` takes that much, until its input closes."""

import ctypes
import sys

# An allocation is rounded up to this.
_GRANULE_BYTES = 2 * 2**20


def _main(size_bytes: int) -> None:
    """A negative size is the memory to leave free, after this program's own context is made."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *args: object) -> None:
        if code := getattr(cuda, name)(*args):
            sys.exit(f"{name} failed with CUDA error {code}.")

    context, pointer = ctypes.c_void_p(), ctypes.c_uint64()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuInit", 0)
    call("cuCtxCreate_v2", ctypes.byref(context), 0, 0)
    if size_bytes < 0:
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        size_bytes = (free.value + size_bytes) // _GRANULE_BYTES * _GRANULE_BYTES
    call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size_bytes))
    print("holding", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _main(int(sys.argv[1]))
