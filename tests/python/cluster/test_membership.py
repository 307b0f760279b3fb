import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from kerasfleet.cluster.membership import find_cluster
from kerasfleet.cluster.slurm_lists import expand_counts, expand_nodes

GPUS = ["GPU:0", "GPU:1", "GPU:2", "GPU:3"]


def slurm(task, node, local, **more):
    step = {"NUM_TASKS": "3", "NODELIST": "node[9-10]", "TASKS_PER_NODE": "2,1", "ID": "0"}
    env = {f"SLURM_STEP_{name}": value for name, value in step.items()}
    own = {"SLURM_PROCID": str(task), "SLURMD_NODENAME": node, "SLURM_LOCALID": str(local)}
    return find_cluster({**env, **own, "SLURM_JOB_ID": "7", **more})


def test_slurms_tasks_meet_at_the_first_and_divide_each_nodes_gpus():
    tasks = [slurm(0, "node9", 0), slurm(1, "node9", 1), slurm(2, "node10", 0)]
    assert [(task.rank, task.size) for task in tasks] == [(0, 3), (1, 3), (2, 3)]
    assert {task.address for task in tasks} == {("node9", tasks[0].address[1])}
    assert [task.share_of(GPUS) for task in tasks] == [GPUS[:2], GPUS[2:], GPUS]
    assert tasks[1].share_of(GPUS[:1]) == GPUS[:1]


def test_gpus_that_slurm_has_divided_are_not_divided_again():
    assert slurm(1, "node9", 1, SLURM_GPUS_PER_TASK="2").share_of(GPUS[:2]) == GPUS[:2]


@pytest.mark.parametrize(
    ("variables", "divided", "shared"),
    [
        ({"TRES_BIND": "gres/gpu:none"}, True, False),
        ({"TRES_BIND": "gpu:verbose,none"}, True, False),
        ({"GPU_BIND": "none", "GPUS_PER_TASK": "2"}, True, False),
        ({"TRES_BIND": "gres/nic:closest+gres/gpu:none", "GPUS_PER_TASK": "2"}, True, False),
        ({"TRES_BIND": "gres/nic:closest"}, True, False),
        ({"TRES_BIND": "gres/gpu:per_task:4"}, False, False),
        ({"TRES_BIND": "gres/gpu:single:1"}, False, False),
        ({"TRES_BIND": "gres/gpu:single:2"}, False, True),
        ({"NTASKS_PER_GPU": "2"}, False, True),
        ({"GPU_BIND": "closest"}, False, True),
        ({"GPU_BIND": "map_gpu:1,0"}, False, False),
        ({"GPU_BIND": "map_gpu:0*2,1*2"}, False, True),
        ({"GPU_BIND": "mask_gpu:0x3,0xC"}, False, False),
        ({"GPU_BIND": "mask_gpu:3,6"}, False, True),
    ],
)
def test_each_binding_gives_its_share(variables, divided, shared):
    task = slurm(1, "node9", 1, **{f"SLURM_{name}": value for name, value in variables.items()})
    assert task.share_of(GPUS) == (GPUS[2:] if divided else GPUS)
    assert task.shares_a_card(len(GPUS)) == shared


def test_a_task_that_has_its_node_to_itself_knows_that_others_share_a_card():
    task = slurm(2, "node10", 0)
    assert (task.shares_a_card(1), task.shares_a_card(2)) == (True, False)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="Slurm runs on Linux")
@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminals_variables_count_only_for_the_task_that_has_it(terminal):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", "import time; time.sleep(60)"]
    stdin = theirs if terminal else subprocess.PIPE
    with subprocess.Popen(command, stdin=stdin, start_new_session=True) as task:
        try:
            cluster = slurm(0, "node9", 0, SLURM_PTY_PORT="1", SLURM_TASK_PID=str(task.pid))
        finally:
            task.kill()
            os.close(ours)
            os.close(theirs)
    assert (cluster is None) == terminal


def test_a_first_task_that_cannot_be_seen_is_taken_to_have_the_terminal():
    assert slurm(0, "node9", 0, SLURM_PTY_PORT="1") is None


def test_a_chief_comes_first_and_one_task_is_no_cluster():
    jobs = {"worker": ["a:2", "b:1"], "chief": ["a:1"], "evaluator": ["c:1"]}
    config = {"cluster": jobs, "task": {"type": "worker", "index": 0}}
    cluster = find_cluster({"TF_CONFIG": json.dumps(config)})
    assert (cluster.rank, cluster.size, cluster.address) == (1, 3, ("a", 1))
    assert cluster.share_of(GPUS) == GPUS[2:]
    assert find_cluster({"TF_CONFIG": "{}"}) is None
    assert find_cluster({"SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "4"}) is None


def test_slurms_short_lists_are_expanded():
    names = "a08 a09 a10 a12 b r1n1 r1n2 r2n1 r2n2"
    assert expand_nodes("a[08-10,12],b,r[1-2]n[1-2]") == names.split()
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]


@pytest.mark.parametrize(
    ("hosts", "on_one_machine"),
    [(("box", "box"), True), (("localhost", "127.0.0.2"), True), (("box", "localhost"), False)],
)
def test_the_workers_of_one_machine_meet_on_loopback(hosts, on_one_machine):
    config = {"cluster": {"worker": [f"{host}:{5 + i}" for i, host in enumerate(hosts)]}}
    task = find_cluster(
        {"TF_CONFIG": json.dumps({**config, "task": {"type": "worker", "index": 1}})}
    )
    assert task.is_on_one_machine == on_one_machine
    assert task.address == ("127.0.0.1" if on_one_machine else "box", 5)
