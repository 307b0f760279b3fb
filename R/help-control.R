# The rules for each case, which are too long to stand beside the code.
# A table's row must be one line, so these files have no limit on the length of lines.

#' @section Faults and remedies:
#' A trainer that has input and is silent for `step_timeout` has stalled. Time in your own code does not
#' count, nor does time for which the job was suspended, nor compiling. A message names a generator or
#' callback that takes over a minute, or over `step_timeout`.
#'
#' A stalled or crashed trainer is replaced. If the same kind of fault comes again, the next trainer
#' gets the next remedy:
#'
#' | Kind | Remedies after a plain restart |
#' |---|---|
#' | `stall` | `no_p2p` (NCCL without peer-to-peer), `no_nccl` (a ring all-reduce), `one_device` |
#' | `nccl` | `no_p2p`, `no_nccl`, `one_device` |
#' | `cuda` | `deterministic` (op determinism, which can make embeddings much slower), `one_device` |
#' | `crash`, `cudnn`, `connection`, `link`, `gpu unavailable` | None |
#' | `out of memory` | On JAX, at once: `shard` on several devices, and then on GPUs `preallocate` (their free memory in one piece, against fragmentation). Otherwise not restarted. |
#' | `missing gpu`, `error` | Not restarted |
#'
#' **No remedy has been tried on a GPU.** Users of TensorFlow report that `no_p2p` ends such stalls, and
#' that `deterministic` helps with some CUDA faults. For `no_nccl` there is no such report.
#'
#' | Subject | Rule |
#' |---|---|
#' | `cudnn` | It also covers a broken cuBLAS or CUDA compiler. |
#' | `missing gpu` | The trainer does not see a GPU that the session does, as when `tensorflow::set_random_seed()` has set `CUDA_VISIBLE_DEVICES` to `-1`. |
#' | `no_nccl` | JAX has only NCCL, and so passes over it. |
#' | `one_device` | It trains the same batches. |
#' | `deterministic` | It asks for the same bits in every run on a GPU, but can be slower by orders of magnitude. It also turns off the tuning of matrix products. So a `seed` does not turn it on, and a message says once that runs may differ in their last digits. On a GPU, every promise of equal bits needs this remedy. |
#' | `flash_attention` | JAX cannot divide cuDNN's attention and LSTM among GPUs, so these are used on one GPU only. Plain attention keeps a score for each pair of positions, and a message says so above 1 GB. This remedy saves that memory, but each GPU then computes the whole batch. |
#' | The trainer's log | `fit_report()$incidents$evidence` has its last lines and, for a stall, its stacks. The trainer sees only its own GPUs, and numbers them from 0. `NCCL_DEBUG` is `WARN` unless you have set it. |
#' | The trainer's settings | It gets the session's TF32 and op determinism and, on Linux, its libraries of custom operations. |
#' | A trainer on a thread | It cannot be killed, so a stall is an error, and the thread stays until R exits. It can start with `no_nccl` and `one_device`. On TensorFlow, `deterministic` holds for the whole session during the call, and needs an earlier `set_random_seed()`. `no_p2p` needs `NCCL_P2P_DISABLE=1` before R starts. A message names what could not be applied. |
#'
#' @section Values that are not finite:
#' | Case | What happens |
#' |---|---|
#' | Loss scaling absorbs an overflow | The fit goes on. |
#' | The loss scale falls below `2^-24`, the least float16 | The fit stops, also with `"skip"`, and the model gets its first scale back. |
#' | With loss scaling, a fit ends with no update and a loss that is not finite | The same |
#' | Only the loss is not finite | One message gives its step. With `callback_terminate_on_nan()`, the fit ends after that step. |
#' | Only a metric is NaN | The fit goes on, without a message. |
#' | The session cannot repeat the fault, as after a GPU's other rounding; or the fit is in a cluster | The error has the step, but no row or layer. |
#'
#' The trainer may find such a value only with its next snapshot, and then goes back to that step. So a
#' generator may have been called for later batches, which are not trained.
#'
#' @section Launchers:
#' The *far machine* needs Linux. [launcher_ssh()] and [launcher_slurm()] install the rest. A Python that
#' you provide needs the backend in this session's version, apart from its last number.
#' For JAX, that number may be higher, but not lower. NumPy's version may differ. Python must be 3.10 or
#' later; JAX needs 3.11 from its version 0.7 on, and 3.12 from 0.11 on.
#'
#' | Subject | Rule |
#' |---|---|
#' | The words of a plain command | kerasfleet passes them to no shell, though ssh hands them to one on the far machine. It adds `-I -B -u -q -i`, so the last word must be Python, or a script that passes its arguments on. |
#' | The command | It must pass on its standard input and output, open no terminal, and ask nothing. Where ssh needs a second factor, log in once at a terminal with a `ControlMaster` that stays open. The ssh of Windows has none, so there use that of WSL: `c("wsl", "ssh", ...)`. |
#' | Environment variables | The trainer has the far machine's, and of yours only `NCCL_P2P_DISABLE`, `NVIDIA_TF32_OVERRIDE` and `TF_ENABLE_ONEDNN_OPTS`. Set others with `env` in the command. The command itself gets all of yours, and `srun` passes them on unless you give it `--export`. |
#' | Safety | Only the command protects your data and weights on their way. What comes back runs no code in your session, and may be only as large as what was asked for, plus 5 MB. A prediction of unknown size may have 1 GB for each batch and device. |
#' | Kernels | A step is traced for the far GPUs, so it has cuDNN's recurrent layers and flash attention wherever it would have them there. On JAX that needs the very same release at both ends, and takes a few seconds for each new shape. For an LSTM from a session without CUDA, it also needs a recent JAX, such as 0.12. On TensorFlow, `compile()` has turned `jit_compile = "auto"` into `FALSE` in a session without a GPU, so give `TRUE` there to have XLA. Libraries of custom TensorFlow operations are not sent. |
#' | GPUs | If the driver shows a GPU that the backend cannot use, the call is refused, unless `devices` has names such as `"CPU:0"`. So it is for AMD's cards on JAX. Only one task of a Slurm job is used, and a message says if there are more. In a plain command ask for one node, since `--gpus=4` may span several. |
#' | Docker | Give it `--log-driver=none`, or it writes every snapshot of the weights into its log. NCCL needs `--shm-size`. |
#' | Arrays | They cross once, except for text, sparse matrices, data that the model preprocesses, and data that is reshaped for the model. |
#' | Delay | Batches run ahead by three round trips. Each epoch's end, and each validation, costs about one. |
#' | A cluster | Its workers cannot have a launcher. |
#'
#' | If | Then |
#' |---|---|
#' | The job waits in a queue | A message says so. The wait has no limit but `time_limit`, and Ctrl-C takes the job out of the queue. A command that shows no sign of a queue has `startup_timeout` to start Python. Behind a plain ssh command, a job stays in the queue until its turn, which [launcher_slurm()] prevents. |
#' | The link drops, the laptop sleeps, or the job's time runs out | The launcher is run again, and the new trainer catches up from the last snapshot. No step is lost. The incident is of the kind `link`. |
#' | The link is silent for `worker_timeout` | The same. The far end then ends itself too, and frees its GPUs. Slow R code or a long transfer does not trigger this timeout. |
#' | The launcher fails when it is run again | It is tried at growing intervals, for `startup_timeout` in all. A refused login is not tried again. The error, of class `kerasfleet_error_launcher`, then says which step the model and the checkpoint hold, and how to go on. |
#' | The far trainer crashes or stalls | It is replaced within the same job, with the remedies above. |
#' | You press Ctrl-C while the link is down | The model holds the last snapshot. |
#' | R is killed | The launcher and the far processes end. They have made no file that has a name. On Windows, a launcher that is still in a queue stays there until its turn. |
#'
#' @name fleet_control
NULL
