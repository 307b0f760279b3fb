"""Lines that TensorFlow, CUDA and NCCL write, and what each is taken for."""

import pytest

from kerasfleet.supervisor.diagnosis import Failure, Fault, diagnose
from kerasfleet.supervisor.remedies import Remedy, next_remedy
from kerasfleet.wire.protocol import STEP_MARK, Start

REMOTE = "remote process exited or there was a network error"
NCCL = [
    "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
    "unhandled system error (run with NCCL_DEBUG=INFO for details)",
    "internal error - please report this issue to the NCCL developers",
    "invalid argument (run with NCCL_DEBUG=WARN for details)",
    "invalid usage (run with NCCL_DEBUG=WARN for details)",
]
NCCL_FORMS = ["NCCL: {}. Set NCCL_DEBUG=WARN for detail.", "Error invoking NCCL: {}"]
LINES = {
    Fault.NCCL: [form.format(text) for form in NCCL_FORMS for text in NCCL],
    Fault.CUDA: [
        "failed to synchronize: CUDA_ERROR_MISALIGNED_ADDRESS: misaligned address",
        "CUDA_ERROR_ILLEGAL_INSTRUCTION: an illegal instruction was encountered",
        "CUDA error: an illegal memory access was encountered",
    ],
    Fault.CUDNN: [
        "Failed to get convolution algorithm. This is probably because cuDNN failed to initialize",
        "DNN library initialization failed. Look at the errors above for more details.",
        "No DNN in stream executor.",
        "No DNN support for stream",
        "Dnn is not supported",
        "Loaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.3.0.",
        "Failed to initialize BLAS support",
        "libdevice not found at ./libdevice.10.bc",
        "Autotuning failed for HLO: %dot",
        "CUDNN_STATUS_EXECUTION_FAILED in cuda_dnn.cc(3956): 'cudnnConvolutionForward(...)'",
        "Failed to determine best cudnn convolution algorithm for: %cudnn-conv",
    ],
    Fault.MEMORY: [
        "Failed copying input tensor in order to run _EagerConst: Dst tensor is not initialized.",
        "failed to allocate memory",
        "Autotuning failed: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 16 bytes.",
        "failed call to cuInit: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "NCCL operation ncclGroupEnd() failed. Last NCCL warning 'Cuda failure 2 'out of memory''",
        "NCCL WARN Cuda failure 'out of memory'",
    ],
    Fault.UNAVAILABLE: [
        "Unable to initialize backend 'cuda': DEADLINE_EXCEEDED: GetKeyValue() timed out",
        "Failed call to cuDevicePrimaryCtxRetain: CUDA_ERROR_DEVICE_UNAVAILABLE: busy",
    ],
}
HARMLESS = [
    "E0000 cuda_dnn.cc:8579] Unable to register cuDNN factory",
    "E0000 cuda_blas.cc:1407] Unable to register cuBLAS factory",
    "Local rendezvous recv item cancelled. Key hash: 1",
    "Loaded cuDNN version 90300",
    "NCCL version 2.25.1+cuda12.8",
    "node1:7:7 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]",
    "Can't find libdevice directory ${CUDA_DIR}/nvvm/libdevice.",
]
OUTLIVED = [
    "failed to allocate 3.5GiB (3758096384 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY",
    "[0] Failed to allocate device memory of 28.85GiB (30979129344 bytes): RESOURCE_EXHAUSTED: : "
    "CUDA_ERROR_OUT_OF_MEMORY: out of memory",
    "libdevice not found at ./libdevice.10.bc",
]
LABELS = "InvalidArgumentError: Received a label value of 3"


@pytest.mark.parametrize(("fault", "line"), [(f, x) for f, lines in LINES.items() for x in lines])
def test_a_line_gets_its_diagnosis_in_an_error_or_a_log(fault, line):
    for failure in Failure("raised", error=f"InternalError: {line}"), Failure("died", line):
        for in_cluster in False, True:
            diagnosis = diagnose(failure, in_cluster)
            assert diagnosis.fault is fault
            assert line in diagnosis.evidence


@pytest.mark.parametrize("form", NCCL_FORMS)
def test_a_remote_exit_is_a_lost_connection_only_in_a_cluster(form):
    failure = Failure("raised", error=f"UnknownError: {form.format(REMOTE)}")
    assert diagnose(failure, in_cluster=True).fault is Fault.CONNECTION
    assert diagnose(failure).fault is Fault.NCCL


@pytest.mark.parametrize(
    "error",
    [
        "DeadlineExceededError: Deadline Exceeded",
        "JaxRuntimeError: DEADLINE_EXCEEDED: GetKeyValue() timed out",
        "InternalError: The task has restarted.\nRPC: /tensorflow.CoordinationService/Heartbeat",
    ],
)
def test_a_silent_peer_is_a_lost_connection_and_no_fault_of_the_model(error):
    assert diagnose(Failure("raised", error=error), in_cluster=True).fault is Fault.CONNECTION
    assert diagnose(Failure("raised", error=error)).fault is Fault.ERROR


@pytest.mark.parametrize("line", HARMLESS + OUTLIVED)
def test_a_harmless_line_changes_no_diagnosis(line):
    assert diagnose(Failure("stalled", line, stalled=True)).fault is Fault.STALL
    assert diagnose(Failure("raised", line, error=LABELS)).fault is Fault.ERROR
    assert (diagnose(Failure("died", line)).fault is Fault.CRASH) == (line in HARMLESS)


def test_source_locations_are_dropped():
    block = "\n=== Source Location Trace: === \ntensorflow/core/a.cc:12\nxla/b.h:3\n"
    assert diagnose(Failure("raised", error=LABELS + block)).evidence == LABELS.split(": ")[1]
    assert diagnose(Failure("died", f"before{block}after")).evidence == "before\nafter"


def test_a_missing_gpu_is_not_retried():
    assert next_remedy(Fault.NO_GPU, False, (), Start(("GPU:0",))) is None


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4096 bytes.", Fault.MEMORY),
        ("INTERNAL: Out of memory allocating 4096 bytes.", Fault.MEMORY),
        ("INTERNAL: Failed to launch CUDA kernel: fusion: CUDA_ERROR_OUT_OF_MEMORY", Fault.MEMORY),
        ("INTERNAL: Failed to launch CUDA kernel: fusion; block dims: 128x1x1", Fault.CUDA),
        ("INTERNAL: NCCL operation ncclGroupEnd() failed: unhandled system error", Fault.NCCL),
        ("INTERNAL: Autotuning failed for HLO: %custom-call", Fault.CUDNN),
        ("FAILED_PRECONDITION: No visible GPU devices.", Fault.NO_GPU),
        ("Termination timeout for `all reduce` of 40 seconds exceeded. Exiting", Fault.STALL),
        ("UNKNOWN: Gloo all-reduce failed: Connection closed by peer", Fault.CONNECTION),
    ],
)
def test_jaxs_errors_get_their_diagnosis(line, fault):
    for failure in Failure("raised", error=f"JaxRuntimeError: {line}"), Failure("died", line):
        assert diagnose(failure, in_cluster=True).fault is fault


def test_jax_has_shards_for_a_remedy_but_no_other_all_reduce():
    abilities = {"can_shard": True, "can_preallocate": True, "needs_nccl": True}
    start = Start(("GPU:0", "GPU:1"), **abilities)
    assert next_remedy(Fault.MEMORY, False, (), start) is Remedy.SHARD
    assert next_remedy(Fault.MEMORY, True, [Remedy.SHARD], start) is Remedy.PREALLOCATE
    assert next_remedy(Fault.MEMORY, True, [Remedy.SHARD, Remedy.PREALLOCATE], start) is None
    assert next_remedy(Fault.MEMORY, False, (), Start(("CPU:0",), **abilities)) is None
    assert next_remedy(Fault.UNAVAILABLE, True, (), start) is Remedy.RESTART
    assert next_remedy(Fault.NCCL, True, [Remedy.NO_P2P], start) is Remedy.ONE_DEVICE
    assert next_remedy(Fault.NCCL, True, [Remedy.NO_P2P, Remedy.SHARD], start) is Remedy.RESTART


def test_what_a_trainer_has_outlived_is_not_the_cause_of_its_crash():
    retry = "failed to allocate 3GiB from device: CUDA_ERROR_OUT_OF_MEMORY\n"
    logs = [retry + STEP_MARK * steps for steps in (0, 1, 2)]
    found = [diagnose(Failure("was killed by SIGSEGV", log)) for log in logs]
    assert [its.fault for its in found] == [Fault.MEMORY, Fault.MEMORY, Fault.CRASH]
    assert found[2].evidence == retry.strip()
