"""What a wait was for, and where a chain of them ends, on made-up stacks and threads."""

import pytest

from stallwatch.probes.jobs.accounting.chains import WaitChains
from stallwatch.probes.jobs.activity import Activity, ThreadTime, WaitCause
from stallwatch.probes.jobs.reasons import classify_wait
from stallwatch.probes.processes.table import Process, Stat
from stallwatch.probes.profiling.spy_output import parse_raw

FUTEX = "do_syscall_64;__x64_sys_futex;futex_wait"
POLL = "do_syscall_64;__x64_sys_poll;do_sys_poll"


@pytest.mark.parametrize(
    ("own", "waker", "expected"),
    [
        (FUTEX, "do_syscall_64;futex_wake;try_to_wake_up", ("thread", True, "")),
        (
            FUTEX,
            "do_syscall_64;nfs_file_read [nfs];asm_sysvec_apic_timer_interrupt;hrtimer_wakeup",
            ("timeout", False, ""),
        ),
        (POLL, "tcp_sendmsg;el1h_64_irq;handle_softirqs;tcp_v4_rcv", ("network", False, "")),
        (POLL, "do_syscall_64;tcp_sendmsg;__local_bh_enable_ip;tcp_v4_rcv", ("network", True, "")),
        (POLL, "asm_common_interrupt;nvidia_isr [nvidia]", ("accelerator", False, "")),
        (
            "filemap_fault;folio_wait_bit_common",
            "ret_from_fork;kthread;nfs_read_completion [nfs]",
            ("file system", False, "NFS"),
        ),
        ("ksys_read;ll_file_read_iter [lustre];cl_sync_io_wait [obdclass]", "", ("file system", False, "Lustre")),
        ("ksys_read;fuse_dev_read;fuse_dev_do_read", "fuse_simple_request;try_to_wake_up", ("thread", True, "")),
        (POLL, "", ("unknown", False, "")),
    ],
)
def test_the_reason_of_a_wait(own, waker, expected):
    assert classify_wait(*(tuple(filter(None, text.split(";"))) for text in (own, waker)))[:3] == expected


def roots_of(running, edges, ranks=(1,)):
    """A thread's id is its process's, then a digit; process 2 is a child of 1."""
    processes = {pid: Process(pid, Stat("python")) for pid in (1, 2, 3)}
    processes[2].parent = processes[1]
    activity = Activity({tid: ThreadTime(tid // 10, 0, seconds) for tid, seconds in running.items()})
    for (waiter, waker), seconds in edges.items():
        activity.add_wait(waiter, WaitCause("thread", waker // 10, waker), seconds, 5)
    return WaitChains(activity, processes, [processes[pid] for pid in ranks], 1.0).follow(processes[1], 10)


def test_a_wait_passes_through_the_threads_of_a_queue_to_the_worker():
    running = {10: 0.7, 11: 0.01, 20: 0.5, 21: 0.01}
    roots = roots_of(running, {(10, 21): 0.3, (21, 20): 0.99, (20, 11): 0.5, (11, 10): 0.99})
    assert roots.loaders[20] == pytest.approx(0.3, abs=0.01) and roots.total_s == pytest.approx(0.3)


def test_a_wait_that_leads_into_another_rank_ends_there():
    roots = roots_of({10: 0.6, 11: 0.01, 30: 1.0}, {(10, 11): 0.4, (11, 30): 0.5, (11, 10): 0.49}, ranks=(1, 3))
    assert roots.ranks[3] == pytest.approx(0.39, abs=0.01) and 30 not in roots.loaders


def test_py_spy_s_lines_lose_their_command():
    text = (
        'process 7:"python a.py --token=x;y";process 8:"python a.py";thread (9): loader;'
        "run (/srv/app/a.py:3);f (b.py:8) 5\n"
        "thread (0x7F00);<module> (a.py) 2\nError: no such process\n"
    )
    assert parse_raw(text, 7) == {
        (8, 9, ("run (app/a.py:3)", "f (b.py:8)"), None): 5,
        (7, 7, ("<module> (a.py:0)",), None): 2,
    }
