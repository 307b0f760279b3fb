# The rules for each case, which are too long to stand beside the code.
# A table's row must be one line, so these files have no limit on the length of lines.

#' @section Who the workers are:
#' | R is started by | Workers |
#' |---|---|
#' | `srun -n 8 Rscript train.R`, from a job script or any shell | 8 |
#' | `R` or `Rscript train.R`, typed in the shell of `srun -n 8 --pty bash` | 1 |
#' | `srun -n 8 --pty R` | 1 |
#' | `Rscript train.R` in a job script, without `srun` | 1 |
#'
#' kerasfleet tells an interactive shell from a task by looking at the task's process in `/proc`. If a
#' container hides that process, start the workers with `env -u SLURM_PTY_PORT srun ...`.
#'
#' @section What the workers must have in common:
#' | Subject | Rule |
#' |---|---|
#' | The call | All make the same calls, with the same model, settings and number of devices. Otherwise each gets an error that says what differs. A layer with `adapt()` must be adapted to the same data. |
#' | The weights | All start from the first worker's, and end with the same weights and history. |
#' | Arrays | They must have the same values on all workers. `preprocess_samples()` gets the whole batch on each. |
#' | A `batch_source()` | Every worker makes its first batch once more, and these must be the same. A function that gives another batch each time cannot be compared. |
#' | Generators and datasets | No two workers' may begin with the same four batches. They may differ in length: a worker whose data has ended takes part at weight 0. |
#' | `steps_per_epoch` | It counts steps of the whole cluster. |
#' | Evaluation and prediction | `evaluate_distributed()` covers all workers' data. `predict_distributed()` involves no other worker, and nor does any call inside a callback or a source. |
#' | Callbacks | They run on every worker. What any of them changes goes to all, and the first worker prevails. |
#' | JAX | A cluster needs version 0.8.2 or later. |
#'
#' @section GPUs:
#' | Case | What happens |
#' |---|---|
#' | Several tasks on one node, also with `cluster = FALSE` | They divide its GPUs, unless Slurm has bound GPUs to tasks or, with `TF_CONFIG`, `CUDA_VISIBLE_DEVICES` is set. `--gpu-bind=none` binds nothing. Prefer one task on each node. Unbound tasks all keep their models on the first card, where Keras makes them. Tasks that each see only their own card, as with `--gpus-per-task`, may lose NVLink, or make NCCL fail. |
#' | Two workers on one GPU, on JAX | It is an error, since NCCL refuses that. |
#' | The same on TensorFlow | They use a ring all-reduce if a node has more tasks than GPUs, or if the binding may give two the same one, as `--ntasks-per-gpu=2` and `--gpu-bind=closest` do. If the nodes differ in their number of GPUs, or you share one through `CUDA_VISIBLE_DEVICES`, give `remedies = "no_nccl"`. |
#' | Exclusive-process mode | It is refused, since a session and its trainer are two processes. |
#'
#' @section Failures:
#' | On one worker | All workers |
#' |---|---|
#' | Early stopping, Ctrl-C, an error, SIGTERM, SIGUSR1 or SIGHUP | Stop at the same step and in the same way, and name that worker. Steps that are already queued are finished first. |
#' | The trainer crashes or stalls | Restart from the last snapshot that all have, and lose nothing. |
#' | R dies, or is unreachable for `worker_timeout` | Keep the last snapshot, and raise an error that names it. |
#' | It does not arrive within `startup_timeout` | Raise an error that names it. |
#'
#' @section The network:
#' | Connection | Rule |
#' |---|---|
#' | The sessions | They meet at one port of the first worker: its own in `TF_CONFIG` or, under Slurm, `KERASFLEET_PORT` or else one from 20000 to 31999 that follows from the job's number. It closes once all have arrived. A caller must prove that it knows the job's secret, and nothing that it sends is unpickled. The traffic is not encrypted. |
#' | The secret | It comes from `KERASFLEET_SECRET`, or else from a file that kerasfleet makes in `tools::R_user_dir("kerasfleet", "config")`. Set the variable if the workers share no home folder. |
#' | JAX's coordinator | It is the first worker's trainer. From JAX 0.12 on, it has mutual TLS, with certificates that follow from the secret. That needs the Python package cryptography. |
#' | The gradients | They travel unencrypted, through NCCL on GPUs and Gloo on CPUs. Between machines, Gloo listens at the address of the host name, which must not resolve to a loopback address. |
#' | One machine | Workers count as on one machine if they all have one host name, or all have loopback addresses. Other users of that machine can reach loopback too. NCCL then uses loopback, unless you have set `NCCL_SOCKET_IFNAME`. |
#' | Proxies | The workers connect directly, whatever `http_proxy`, `https_proxy` and `grpc_proxy` say. Your R code still sees those variables. |
#'
#' @name fleet_rank
NULL
