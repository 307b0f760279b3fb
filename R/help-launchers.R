# The rules for each case, which are too long to stand beside the code.
# A table's row must be one line, so these files have no limit on the length of lines.

#' @section What is installed:
#' With `python = NULL`, the first call has [uv](https://docs.astral.sh/uv/) install this session's
#' versions of Python, the backend and NumPy on the far machine. A message shows the progress. That
#' time does not count towards `startup_timeout`. Later calls need no download.
#'
#' | Subject | Rule |
#' |---|---|
#' | Where | All is in `~/.cache/kerasfleet`, or under `XDG_CACHE_HOME` if that is set there or in `before`. With CUDA it takes several GB for each version. You may remove the folder whenever no fit uses it. |
#' | uv | If the machine has none, its `python3` fetches one into that folder. uv's own settings apply, such as a mirror or a proxy. |
#' | Python | uv downloads one only if the machine has none of the session's version. |
#' | CUDA, by ssh | It is installed if `nvidia-smi` shows a card. JAX gets CUDA 13 with a driver from version 580 and cards from Turing on. Otherwise it is CUDA 12, which needs a driver from version 525. |
#' | CUDA, under Slurm | The login node installs before the job is submitted, and cannot see the job's cards. So a job with GPUs gets CUDA 12. The nodes must share the folder. |
#' | A set-up that is broken off | It leaves only its finished downloads, and the next call goes on from those. Several sessions may set up at once. |
#'
#' @section Logging in:
#' ssh reads your own configuration, and checks the host's key as it always does. It cannot ask you
#' anything, so log in once at a terminal to accept a new key, and keep your own key in an agent.
#' `before`, uv and `srun` run in a login shell, so that `module` is known.
#'
#' @name launcher_ssh
NULL
