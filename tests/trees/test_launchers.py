"""How processes are grouped into jobs, and ranks found and numbered, on simulated trees of each launcher."""

import pytest

from stallwatch.probes.jobs.discovery.programs import python_target
from support.trees import check, load, process

TORCH = "7f0000000000-7f0000001000 r-xp 00000000 08:01 42 /venv/lib/torch/lib/libtorch_cpu.so"
CUDA = "7f1000000000-7f1000001000 r-xp 00000000 08:01 43 /usr/lib/libcuda.so.550.90"
NVML = "7f2000000000-7f2000001000 r-xp 00000000 08:01 44 /usr/lib/libnvidia-ml.so.550.90"
SPAWNED = "python -c from multiprocessing.spawn import spawn_main"


def program(pid, command="python train.py", *, maps=TORCH, threads=(), variables=None, name=None, **fields):
    arguments = command.split(" ", 2) if " -c " in command else command.split()
    base = process(pid, name=name or arguments[0], **fields)
    own = {
        f"proc/{pid}/cmdline": "\0".join(arguments).encode() + b"\0",
        f"proc/{pid}/environ": "".join(f"{name}={value}\0" for name, value in (variables or {}).items()).encode(),
        f"proc/{pid}/maps": maps,
        **{f"proc/{pid}/task/{9000 + 10 * pid + n}/comm": thread for n, thread in enumerate(threads)},
    }
    return lambda step: base(step) | own


def shell(pid, command="bash", **fields):
    return program(pid, command, maps="", running=0, **fields)


def worker(pid, parent, **fields):
    return program(pid, name="pt_data_worker", parent=parent, **fields)


def torchrun(pid, first_rank=0, parent=1, inherited=None, **fields):
    parts = [
        program(
            pid, "python /venv/bin/torchrun", name="pt_elastic", running=0, parent=parent, variables=inherited, **fields
        )
    ]
    for local in (0, 1):
        variables = (inherited or {}) | {"RANK": first_rank + local, "LOCAL_RANK": local, "WORLD_SIZE": 16}
        parts += [
            program(pid + 1 + local, parent=pid, variables=variables, threads=["gloo_tcp_loop"], running=0.3, **fields),
            worker(pid + 3 + local, pid + 1 + local, variables=variables, **fields),
        ]
    return parts


def jobs(folder, *parts, arguments=()):
    found = check(folder, load([1] * 8), *parts, arguments=arguments)["signals"]["jobs"]
    return {job["id"]: {rank["pid"]: rank["rank"] for rank in job["ranks"]} for job in found}


def test_torchruns_ranks_are_one_job_and_have_their_global_numbers(tmp_path):
    assert jobs(tmp_path, *torchrun(60, first_rank=8)) == {"pid:60": {61: 8, 62: 9}}


def test_two_launches_from_one_script_stay_two_jobs(tmp_path):
    both = shell(50, "bash both.sh"), *torchrun(60, parent=50), *torchrun(70, parent=50)
    assert jobs(tmp_path, *both) == {"pid:60": {61: 0, 62: 1}, "pid:70": {71: 0, 72: 1}}


def test_two_launches_in_one_slurm_job_are_numbered_apart(tmp_path):
    step = {"cgroup": "0::/system.slice/slurmstepd.scope/job_8812/step_0"}
    listed = {"sys/fs/cgroup/system.slice/slurmstepd.scope/job_8812/cgroup.procs": "60\n70"}
    found = jobs(tmp_path, *torchrun(60, **step), *torchrun(70, **step), listed)
    assert found == {"slurm:8812": {61: 0, 62: 1, 71: 0, 72: 1}}


def test_the_innermost_launcher_gives_the_number(tmp_path):
    under_srun = torchrun(60, first_rank=6, parent=50, inherited={"SLURM_PROCID": 3, "WORLD_SIZE": 8})
    assert jobs(tmp_path, shell(50), *under_srun) == {"pid:60": {61: 6, 62: 7}}


@pytest.mark.parametrize("gpus", [False, True])
@pytest.mark.parametrize("node", [0, 2])
def test_lightnings_first_rank_starts_the_others_and_trains_too(tmp_path, gpus, node):
    def rank(local):
        variables = {"LOCAL_RANK": local, "NODE_RANK": node, "WORLD_SIZE": 32} if local else {}
        held = {"gpus": range(8) if gpus else (), "maps": f"{TORCH}\n{CUDA}"}
        return program(60 + local, parent=60 if local else 50, variables=variables, **held)

    parts = shell(50), *map(rank, range(8)), worker(70, 60), worker(71, 61, variables={"LOCAL_RANK": 1})
    assert jobs(tmp_path, *parts) == {"pid:60": {60 + local: 8 * node + local for local in range(8)}}


def test_a_child_that_holds_another_gpu_is_a_rank_and_one_that_holds_the_same_is_not(tmp_path):
    parts = [process(60, gpus=[0]), process(61, parent=60, gpus=[1]), process(62, parent=60, gpus=[0])]
    assert jobs(tmp_path, *parts) == {"pid:60": {60: 0, 61: 1}}


def test_spawned_ranks_are_numbered_by_their_order_and_their_parent_is_none(tmp_path):
    ranks = [program(pid, SPAWNED, parent=60, threads=["pt_gloo_runloop"], running=0.02) for pid in (62, 63)]
    parts = program(60, running=0.5), *ranks, program(64, SPAWNED, parent=62)
    (job,) = check(tmp_path, load([1]), *parts)["signals"]["jobs"]
    assert (job["id"], job["name"]) == ("pid:60", "train.py")
    assert [(rank["pid"], rank["rank"], rank["name"]) for rank in job["ranks"]] == [
        (62, 0, "train.py"),
        (63, 1, "train.py"),
    ]


@pytest.mark.parametrize("command", [SPAWNED, "python compile_worker.py"])
def test_what_a_rank_starts_is_no_rank_for_the_variables_that_the_rank_set_for_itself(tmp_path, command):
    def helper(pid, parent, number):
        return program(pid, command, parent=parent, variables={"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": 2})

    spawned = [program(pid, SPAWNED, parent=60, threads=["pt_gloo_runloop"]) for pid in (61, 62)]
    parts = program(60, running=0), *spawned, helper(63, 61, 0), helper(64, 62, 1)
    assert jobs(tmp_path / "spawn", *parts) == {"pid:60": {61: 0, 62: 1}}
    second = program(61, parent=60, variables={"LOCAL_RANK": 1, "WORLD_SIZE": 2})
    assert jobs(tmp_path / "lightning", program(60), second, helper(63, 60, 0)) == {"pid:60": {60: 0, 61: 1}}


def test_a_script_that_starts_itself_for_every_rank_is_only_their_launcher(tmp_path):
    ranks = [program(61 + local, parent=60, variables={"LOCAL_RANK": local, "WORLD_SIZE": 2}) for local in (0, 1)]
    assert jobs(tmp_path, program(60), *ranks) == {"pid:60": {61: 0, 62: 1}}


def test_the_rank_that_runs_the_rendezvous_is_rank_0_whenever_it_was_started(tmp_path):
    ranks = (
        program(60, parent=50, threads=["gloo_tcp_loop"]),
        program(61, parent=50, threads=["gloo_tcp_loop", "pt_tcpstore_uv"]),
    )
    assert jobs(tmp_path, shell(50), *ranks) == {"pid:60": {60: 1, 61: 0}}


def test_a_launcher_with_no_ranks_and_the_trials_of_a_sweep_get_no_numbers(tmp_path):
    assert jobs(tmp_path / "a", program(60, "python /venv/bin/torchrun")) == {"pid:60": {60: None}}
    sweep = program(60, "python sweep.py", running=0), program(61, parent=60), program(62, parent=60)
    assert jobs(tmp_path / "b", *sweep) == {"pid:60": {61: None, 62: None}}


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"])
def test_mpiruns_ranks_are_found_below_their_wrapper_scripts(tmp_path, variable):
    parts = [program(60, "mpirun", maps="", running=0)]
    for number in (0, 1):
        variables = {variable: 5 - number, "PMI_SIZE": 8}
        parts.append(shell(70 + number, "bash bind.sh", parent=60, variables=variables))
        parts.append(program(80 + number, parent=70 + number, variables=variables))
    assert jobs(tmp_path, *parts) == {"pid:60": {80: 5, 81: 4}}


def test_ranks_started_by_hand_are_one_job_for_each_port(tmp_path):
    def rank(pid, number, port):
        return program(pid, parent=50, variables={"RANK": number, "WORLD_SIZE": 2, "MASTER_PORT": port})

    parts = (
        shell(50),
        rank(60, 0, 1),
        rank(61, 0, 2),
        rank(62, 1, 1),
        rank(63, 1, 2),
        program(64, "vim", maps="", parent=50),
    )
    assert jobs(tmp_path, *parts) == {"pid:60": {60: 0, 62: 1}, "pid:61": {61: 0, 63: 1}}


def test_two_programs_that_each_run_a_rendezvous_are_not_one_job(tmp_path):
    alone = [program(pid, parent=50, threads=["pt_gloo_runloop", "pt_tcpstore_uv"]) for pid in (60, 61)]
    assert jobs(tmp_path, shell(50), *alone).keys() == {"pid:60", "pid:61"}


def test_other_busy_programs_are_jobs_only_where_there_is_no_real_one(tmp_path):
    hog = program(90, "sha256sum", maps="")
    assert jobs(tmp_path / "a", hog).keys() == {"pid:90"}
    assert jobs(tmp_path / "b", hog, program(60)).keys() == {"pid:60"}
    jax = "7f0000000000-7f0000001000 r-xp 00000000 08:01 42 /venv/jaxlib/libjax_common.so"
    assert jobs(tmp_path / "c", hog, program(60, maps=jax)).keys() == {"pid:60"}


def test_stallwatch_is_no_job_and_no_rank(tmp_path):
    ours = program(62, "python /venv/bin/stallwatch check", name="stallwatch", maps="", parent=60)
    helper = program(63, "python -I -S /venv/stallwatch/probes/symbols/elf_child.py", maps="", parent=62)
    parts = shell(60, "bash run.sh"), program(61, maps="", parent=60), ours, helper
    assert jobs(tmp_path / "a", *parts, arguments=["--pid", 60]) == {"pid:60": {61: 0}}
    assert jobs(tmp_path / "b", *parts).keys() == {"pid:61"}


def test_a_job_is_named_by_its_script_and_user_and_no_argument_is_kept(tmp_path):
    job = program(60, "python -u /home/alice/sweep/train.py --token hunter2")
    result = check(tmp_path, load([1]), job, {"proc/60/status": "Name:\tpython\nUid:\t1234\t1234"})
    assert [(one["name"], one["user"]) for one in result["signals"]["jobs"]] == [("train.py", "1234")]
    assert "hunter2" not in str(result) and "alice" not in str(result)


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("python -m vllm.serve --api-key x", ("-m", "vllm.serve")),
        ("python -umtrain x", ("-m", "train")),
        ("python -W ignore -X dev -u a.py -m x", ("", "a.py")),
        ("python -Wignore a.py", ("", "a.py")),
        ("python -Bc secret", ("-c", "secret")),
        ("python - secret", ("", "")),
        ("python -i", ("", "")),
    ],
)
def test_what_a_python_command_line_runs(command, target):
    assert python_target(command.split()) == target


def test_a_program_that_only_watches_the_gpus_is_no_job(tmp_path):
    watcher = program(60, "gpud", maps=NVML, gpus=range(8), running=0.02)
    assert jobs(tmp_path / "a", watcher) == {}
    assert jobs(tmp_path / "b", watcher, program(70, maps=CUDA, gpus=[0])) == {"pid:70": {70: 0}}


def test_slurmstepd_holds_no_gpu_for_its_job_and_is_no_rank(tmp_path):
    step = {"proc/60/cmdline": b"slurmstepd: [8812.0]\0", "proc/60/status": "Name:\tslurmstepd\nUid:\t0\t0"}
    parts = process(60, name="slurmstepd", gpus=range(8), running=0.2), program(70, parent=60), step
    (job,) = check(tmp_path, load([1]), *parts)["signals"]["jobs"]
    assert (job["id"], job["gpus"], [rank["pid"] for rank in job["ranks"]]) == ("slurm:8812", 0, [70])


def test_vllms_http_process_engine_and_workers_are_one_job(tmp_path):
    front = program(60, "python /venv/bin/vllm serve model", name="vllm", running=0)
    engine = program(61, "VLLM::EngineCore", name="VLLM::EngineCor", parent=60, running=0.2)
    workers = (program(pid, "VLLM::Worker_TP", parent=61, threads=["gloo_tcp_loop"], running=0.5) for pid in (62, 63))
    assert jobs(tmp_path, front, engine, *workers) == {"pid:60": {62: 0, 63: 1}}


def test_uvicorns_workers_are_one_job_although_their_parent_has_no_framework(tmp_path):
    front = program(60, "python /venv/bin/uvicorn app:app --workers 2", name="uvicorn", maps="", running=0)
    workers = (program(pid, SPAWNED, parent=60, running=0.3) for pid in (61, 62))
    assert {job: set(ranks) for job, ranks in jobs(tmp_path, front, *workers).items()} == {"pid:60": {61, 62}}


def test_the_trainers_of_a_parent_that_does_not_listen_stay_apart(tmp_path):
    sweep = program(60, "python sweep.py", maps="", running=0)
    assert set(jobs(tmp_path, sweep, *(program(pid, SPAWNED, parent=60) for pid in (61, 62)))) == {"pid:61", "pid:62"}
