"""What a trainer's last words mean. No I/O."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass


class Fault(enum.Enum):
    STALL = "stall"
    CRASH = "crash"
    CUDA = "cuda"
    NCCL = "nccl"
    MEMORY = "out of memory"
    CUDNN = "cudnn"
    CONNECTION = "connection"
    ERROR = "error"


@dataclass(frozen=True)
class Failure:
    """How a trainer ended: `summary` completes "The trainer ..."."""

    summary: str
    log: str = ""
    stalled: bool = False
    error: str = ""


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
_SIGNS = {
    Fault.MEMORY: r"OOM when allocating tensor|ResourceExhaustedError|CUDA_ERROR_OUT_OF_MEMORY",
    Fault.CUDA: r"CUDA_ERROR_ILLEGAL_ADDRESS|CUDA_ERROR_LAUNCH_FAILED|Unexpected Event status",
    Fault.NCCL: r"NCCL: unhandled|unhandled cuda error|failed to extend /dev/shm/nccl-"
    r"|support Op 'NcclAllReduce'",
    Fault.CUDNN: r"Could not create cudnn handle|Failed to get convolution algorithm"
    r"|DNN library initialization failed",
}
# TensorFlow also logs this when it then finds a way that needs less memory.
_MEMORY_WARNING = r"ran out of memory trying to allocate(?!.*not a failure)"

_PEER_IS_GONE = re.compile(
    r"(Unavailable|Aborted|Cancelled)Error|[Cc]oordination.*fatal|UNAVAILABLE"
)
_HARMLESS = re.compile(
    r"Unable to register cu\w+ factory|Local rendezvous|computation placer already registered"
    r"|All log messages before absl::InitializeLog|^Extension modules:"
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
    "of the driver or of TensorFlow.",
    Fault.NCCL: "NCCL may need more shared memory (in Docker, --shm-size).",
    Fault.MEMORY: "Use a smaller batch or more devices.",
    Fault.CUDNN: "Free the GPU's memory, and check that cuDNN matches this TensorFlow.",
    Fault.CONNECTION: "Check that the workers can reach each other on any port.",
    Fault.ERROR: "Check the model and the values in the batch, such as labels out of range.",
}


def last_words(text: str, count: int = 30) -> str:
    lines = [line for line in text.splitlines() if line.strip() and not _HARMLESS.search(line)]
    return "\n".join(line[:500] for line in lines[-count:])


def plain_error(text: str) -> str:
    """An error of the trainer's, once, however many replicas have raised it."""
    kind, colon, message = text.partition(": ")
    if not colon or "\n" in kind:
        return last_words(text)  # a traceback
    lines = (line.strip() for line in _WRAPPING.sub("", message).splitlines())
    distinct: dict[str, str] = {}
    for line in filter(None, lines):
        distinct.setdefault(re.split(r"\d", line)[0], line)  # Replicas differ in the numbers.
    return last_words("\n".join(distinct.values()))


def diagnose(failure: Failure, in_cluster: bool = False) -> Diagnosis:
    text = f"{failure.log}\n{failure.error}"
    evidence = last_words(text)
    for fault, sign in [*_SIGNS.items(), (Fault.MEMORY, _MEMORY_WARNING)]:
        if match := re.search(rf"^.*(?:{sign}).*$", text, re.MULTILINE):
            line = match[0][:500]
            evidence = evidence if line in evidence else f"{line}\n{evidence}"
            return Diagnosis(fault, failure.summary, evidence, _ADVICE[fault])
    fault = Fault.STALL if failure.stalled else Fault.ERROR if failure.error else Fault.CRASH
    if in_cluster and not failure.stalled and _PEER_IS_GONE.search(failure.error or evidence):
        fault = Fault.CONNECTION
    if fault is Fault.ERROR:
        evidence = plain_error(failure.error)
    return Diagnosis(fault, failure.summary, evidence, _ADVICE[fault])
