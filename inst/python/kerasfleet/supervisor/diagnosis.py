"""What the log and the error of a failed trainer mean. No I/O."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kerasfleet.system.shortages import DESCRIPTORS_HINT
from kerasfleet.wire.protocol import STEP_MARK


class Fault(enum.Enum):
    STALL = "stall"
    CRASH = "crash"
    CUDA = "cuda"
    NCCL = "nccl"
    MEMORY = "out of memory"
    CUDNN = "cudnn"
    CONNECTION = "connection"
    LINK = "link"
    NO_GPU = "missing gpu"
    UNAVAILABLE = "gpu unavailable"
    MAPPINGS = "out of memory mappings"
    DESCRIPTORS = "out of file descriptors"
    ERROR = "error"


@dataclass(frozen=True)
class Failure:
    """How a trainer ended: `summary` completes "The trainer ..."."""

    summary: str
    log: str = ""
    stalled: bool = False
    error: str = ""
    cut_off: bool = False  # whether the link to a far trainer is lost
    at_start: bool = False  # whether the `error` came before the trainer had a model or a batch


@dataclass(frozen=True)
class Diagnosis:
    fault: Fault
    summary: str
    evidence: str
    advice: str

    @property
    def text(self) -> str:
        return f"The trainer {self.summary}.\n{self.evidence}".strip()


# In order of precedence: a CUDA fault also breaks NCCL, and so does a lack of memory.
_SIGNS = (
    (
        Fault.MEMORY,
        r"OOM when allocating tensor|ResourceExhaustedError|Dst tensor is not initialized"
        r"|failed to allocate memory|Cuda failure (2 )?'out of memory'"
        # The allocator logs a failure, in two wordings, each time that it then asks for less.
        r"|^(?!.*(failed to allocate|Failed to allocate device memory of) \d)"
        r".*CUDA_ERROR_OUT_OF_MEMORY",
    ),
    (
        Fault.CUDA,
        r"CUDA_ERROR_(ILLEGAL_|MISALIGNED_|LAUNCH_FAILED|LAUNCH_TIMEOUT|ECC_UNCORRECTABLE)"
        r"|Unexpected Event status|an illegal memory access was|unspecified launch failure"
        r"|^(?!.*OUT_OF_MEMORY).*Failed to launch CUDA kernel",
    ),
    (Fault.CONNECTION, r"NCCL(:| operation .* failed:) remote process exited"),
    (
        Fault.NCCL,  # TensorFlow writes "NCCL: <text>", and JAX "NCCL operation <name> failed".
        r"\bNCCL: |unhandled cuda error|failed to extend /dev/shm/nccl-|Duplicate GPU detected"
        r"|support Op 'NcclAllReduce'|NCCL operation .* failed",
    ),
    (
        Fault.CUDNN,
        r"Could not create cudnn handle|Failed to get convolution algorithm"
        r"|DNN library initialization failed|No DNN in stream executor|No DNN support for stream"
        r"|Dnn is not supported|Loaded runtime CuDNN library|Failed to initialize BLAS support"
        r"|No blas support for stream",
    ),
    (Fault.MAPPINGS, r"LLVM compilation error: Cannot allocate memory|allocateMappedMemory failed"),
    # TensorFlow also logs this when it then finds a way that needs less memory.
    (Fault.MEMORY, r"ran out of memory trying to allocate(?!.*not a failure)"),
)
# A trainer can outlive these, so they count only in its error, or in the log of a crash.
_SIGNS_IF_FATAL = (
    (Fault.DESCRIPTORS, r"Too many open files"),
    (
        Fault.MEMORY,
        r"CUDA_ERROR_OUT_OF_MEMORY|Out of memory (while trying to allocate|allocating)"
        r"|RESOURCE_EXHAUSTED",
    ),
    (Fault.STALL, r"Termination timeout for"),  # XLA ends a process whose collective hangs.
    (Fault.NO_GPU, r"No visible GPU devices"),
    (
        Fault.CUDNN,
        r"libdevice not found|Autotuning failed|JIT compilation failed"
        r"|CUDNN_STATUS_EXECUTION_FAILED|Failed to determine best cudnn convolution algorithm",
    ),
    (Fault.UNAVAILABLE, r"Unable to initialize backend|CUDA_ERROR_DEVICE_UNAVAILABLE"),
)
_MISSING_GPU = re.compile(r"^[\w.]*MissingGpuError: (.*)", re.MULTILINE)
_SOURCE_LOCATIONS = re.compile(r"=== Source Location Trace: ===(\s+\S+:\d+(?!\S))*")

_NO_CONNECTION = re.compile(
    r"(Unavailable|Aborted|Cancelled|DeadlineExceeded)Error|UNAVAILABLE|DEADLINE_EXCEEDED"
    r"|[Cc]oordination.*fatal|tensorflow\.CoordinationService"
    r"|Gloo .*failed|Connection (closed|reset) by peer|JAX distributed service detected fatal"
    # Another program can take a port before the trainer opens it. A restart gets a new port.
    r"|Could not start gRPC server|Failed to add port to server|\bConnectionError: "
)
_HARMLESS = re.compile(
    r"Unable to register cu\w+ factory|Local rendezvous|computation placer already registered"
    r"|All log messages before absl::InitializeLog|^Extension modules:"
    r"|Loading XLA:CPU AOT result"
)

# What TensorFlow wraps around an operation's own message.
_WRAPPING = re.compile(
    r"Graph execution error:|Detected at node .*|<stack traces unavailable>|^\s+File \".*"
    r"|\[\[.*?\]\]|\[Op:.*?\].*|\{\{(function_)?node .*?\}\}|\[_Derived_\]|\d+ root error.*"
    r"|\d+ successful operations.*|\d+ derived errors.*|^\s*\(\d+\) [A-Z_a-z ]+:"
    r"|Collective ops is aborted by:|The error could be from a previous operation.*"
    r"|Additional GRPC error[\s\S]*|\[type\.googleapis\.com.*",
    re.MULTILINE,
)

_ADVICE = {
    Fault.STALL: "If steps are really this slow, raise `step_timeout` or `startup_timeout` in "
    "fleet_control(). On several GPUs, ask an administrator whether IOMMU or ACS is on.",
    Fault.CRASH: "A SIGKILL often means that the machine or the job ran out of memory. "
    "fleet_doctor() checks the installation.",
    Fault.CUDA: "This is a fault of the driver, a library or the card. Try another version "
    "of the driver, or of TensorFlow or JAX.",
    Fault.NCCL: "NCCL may need more shared memory (in Docker, --shm-size), and cannot join two "
    'workers on one GPU. On TensorFlow, `fleet_control(remedies = "no_nccl")` does without it.',
    Fault.MEMORY: "Use a smaller batch or more devices.",
    Fault.CUDNN: "Free the GPU's memory, and check that cuDNN matches TensorFlow or JAX, "
    "as must the rest of CUDA. fleet_doctor() checks the installation.",
    Fault.NO_GPU: "The trainer gets CUDA_VISIBLE_DEVICES as it is now, not as it was when "
    'Keras started. tensorflow::set_random_seed() sets it to "-1": use '
    "keras3::set_random_seed(). If the variable is right, check the driver with nvidia-smi.",
    Fault.UNAVAILABLE: "Another process may hold the GPU, or the workers may not reach each other "
    "in time. nvidia-smi shows what is on each card.",
    Fault.CONNECTION: "Check that the workers can reach each other on any port.",
    Fault.LINK: "Check the network, and the time limit of a scheduler's job. "
    "fleet_doctor(launcher =) checks the link.",
    Fault.MAPPINGS: "The compiler could not map memory for the step. Free some memory, or have "
    "the system's limit vm.max_map_count raised.",
    Fault.DESCRIPTORS: DESCRIPTORS_HINT,
    Fault.ERROR: "Check the model and the values in the batch, such as labels out of range. If "
    "the labels count from 1, subtract 1, as in `as.integer(y) - 1L`.",
}
_ADVICE_AT_START = (
    "The trainer had not yet been given the model or any data, so neither is the cause. "
    "fleet_doctor() checks the installation."
)


def last_lines(text: str, count: int = 30) -> str:
    lines = text.replace(STEP_MARK, "").splitlines()
    lines = [line for line in lines if line.strip() and not _HARMLESS.search(line)]
    return "\n".join(line[:500] for line in lines[-count:])


def plain_error(text: str) -> str:
    """An error of the trainer's, once, however many replicas have raised it."""
    kind, colon, message = text.partition(": ")
    if not colon or "\n" in kind:
        return last_lines(text)  # a traceback
    lines = (line.strip() for line in _WRAPPING.sub("", message).splitlines())
    distinct: dict[str, str] = {}
    for line in filter(None, lines):
        distinct.setdefault(re.split(r"\d", line)[0], line)  # Replicas differ in the numbers.
    return last_lines("\n".join(distinct.values()))


def _find_sign(signs: Sequence[tuple[Fault, str]], text: str) -> tuple[Fault, str] | None:
    """The first of the faults that shows in `text`, and the line in which it does."""
    lines = text.splitlines()
    for fault, sign in signs:
        if line := next(filter(re.compile(sign).search, lines), None):
            return fault, line[:500]
    return None


def diagnose(failure: Failure, in_cluster: bool = False) -> Diagnosis:
    if failure.cut_off:
        return Diagnosis(Fault.LINK, failure.summary, last_lines(failure.log), _ADVICE[Fault.LINK])
    log, error = (_SOURCE_LOCATIONS.sub("", text) for text in (failure.log, failure.error))
    if missing := _MISSING_GPU.search(error):
        evidence = last_lines(f"{log}\n{missing[1]}")
        return Diagnosis(Fault.NO_GPU, "did not find its GPUs", evidence, _ADVICE[Fault.NO_GPU])
    # What the trainer has outlived is no cause. The next step may have begun before the last mark.
    evidence, log = last_lines(f"{log}\n{error}"), "".join(log.split(STEP_MARK)[-2:])
    text, fatal = f"{log}\n{error}", "" if failure.stalled else error or log
    if found := _find_sign(_SIGNS, text) or _find_sign(_SIGNS_IF_FATAL, fatal):
        fault, line = found
        if fault is Fault.CONNECTION and not in_cluster:
            fault = Fault.NCCL  # There is no other worker, so NCCL has lost its own connection.
        evidence = evidence if line in evidence else f"{line}\n{evidence}"
        return Diagnosis(fault, failure.summary, evidence, _ADVICE[fault])
    fault = Fault.STALL if failure.stalled else Fault.ERROR if failure.error else Fault.CRASH
    if in_cluster and not failure.stalled and _NO_CONNECTION.search(error or evidence):
        fault = Fault.CONNECTION
    if fault is Fault.ERROR:
        advice = _ADVICE_AT_START if failure.at_start else _ADVICE[fault]
        return Diagnosis(fault, failure.summary, plain_error(error), advice)
    return Diagnosis(fault, failure.summary, evidence, _ADVICE[fault])
