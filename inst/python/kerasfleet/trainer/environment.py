"""The environment variables of a trainer's process, beside the user's own."""

DEFAULTS = {
    # Otherwise glibc hands each step's memory back, and the next one faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 26),
    "MALLOC_TOP_PAD_": str(1 << 26),  # This does the same for the heaps of other threads.
    "NCCL_DEBUG": "WARN",  # The log is private, so it can have the warnings that explain a failure.
}
FIXED = {"TF_CPP_MIN_LOG_LEVEL": "1", "TF_USE_LEGACY_KERAS": "0", "TF_CONFIG": "{}"}
