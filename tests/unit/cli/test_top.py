"""`top` on a simulated node of 256 CPUs and 32 disks, at 80 by 24."""

import asyncio
import re

from stallwatch.cli.top.app import TopApp
from stallwatch.cli.top.feeds import RecordedFeed
from stallwatch.config import StoreConfig
from stallwatch.errors import StallwatchError
from stallwatch.samples import Clocks, Disk, Disks, Holder, Missing, Transfers
from stallwatch.samples.devices import Gpu, Gpus, Pci, PciDevice, PcieLink
from stallwatch.util.times import local_time
from support.history import CALM, CROWDED, THROTTLED, Recorder, at
from support.samples import START, Player, cpu_load, job, profile, rank
from support.step_signals import recording

NAME = "[red]\x1b[2J"


def wide_node():
    disks = tuple(
        Disk(
            name=f"nvme{n}n1",
            kind="nvme",
            reads=Transfers(requests=100, latency_s=0.01, histogram={150 if n == 17 else 130: 100}),
        )
        for n in range(32)
    )
    held = rank(running=0.3, quota=0.2, cpu_wait=0.5, holders=(Holder(pid=9, name=NAME, wait_s=0.5),))
    samples = (job(held), cpu_load(*[1.0] * 256), Clocks(cpus=tuple(range(256)), mhz=(2900,) * 256), Disks(disks=disks))
    return Player().play(5, *samples, Missing(kind="Profile", reason="eBPF needs root", enable="use sudo")).answer()


class OneAnswer:
    origin, start = "test", None

    def run(self, on_answer, on_error):
        on_answer(wide_node())

    def flame(self):
        return {"python;a;b": 60, "python;a;c": 30, "other;[user]": 10}


class NoProfile(OneAnswer):
    def flame(self):
        raise StallwatchError("no kernel profile")


def screens(steps, feed=None, size=(80, 24), first="cpu-contention"):
    """Presses each step's keys or takes its size, waits for its phrase, and gives the screen's lines."""

    async def drive():
        app, seen = TopApp(feed or OneAnswer()), []
        async with app.run_test(size=size) as pilot:
            for keys, phrase in [("", first), *steps]:
                await (pilot.press(*keys.split()) if isinstance(keys, str) else pilot.resize_terminal(*keys))
                for _ in range(600):
                    await pilot.pause(0.05)
                    lines = [strip.text for strip in app.screen._compositor.render_strips()]
                    if phrase in "\n".join(lines):
                        break
                assert phrase in "\n".join(lines), "\n".join(lines)
                seen.append("\n".join(lines))
        return seen

    return asyncio.run(drive())


def test_the_overview_fits_with_the_worst_first():
    (screen,) = screens([])
    order = [
        "is stalled",
        "cpu-contention",
        "Fix",
        "cpu-quota",
        "Jobs",
        "Disks",
        "nvme17n1",
        "Kernel",
        "NUMA",
        "q quit",
    ]
    assert [screen.index(word) for word in order] == sorted(screen.index(word) for word in order)
    assert "unknown: eBPF needs root" in screen and "256 CPUs" in screen and "2900 MHz" in screen and " more" in screen
    assert "[red]\\x1b[2J" in screen


def test_the_arrows_choose_whose_fix_is_shown_and_a_resize_lays_the_screen_out_anew():
    first, second, wide, back = screens([("down", "Ask the operator"), ((200, 50), "Verify"), ("down", "")])
    assert "Ask the operator" not in first + back and re.search(r"^> STALL +20% cpu-quota", second, re.MULTILINE)
    assert re.search(r"^d Disks .* c CPUs", wide, re.MULTILINE) and "Ask the operator" in wide


def test_idle_loop_devices_come_after_the_drives():
    class Idle(OneAnswer):
        def run(self, on_answer, on_error):
            disks = tuple(Disk(name=name, kind="other") for name in ("loop10", "loop2", "sda"))
            on_answer(Player().play(5, Disks(disks=disks)).answer())

    overview, screen = screens([("d", "loop10")], Idle(), first="sda")
    assert "loop" not in overview and screen.index("sda") < screen.index("loop2") < screen.index("loop10")


def test_every_page_opens_and_the_long_ones_scroll():
    steps = [
        ("down enter", "critical thread throttled"),
        ("escape u", "use sudo"),
        ("c end", " 255 "),
        ("d end", "nvme31n1"),
        ("j", "CPUs 0"),
        ("question_mark", "RDMA ports and NICs"),
        ("k n r escape", "Enter evidence"),
    ]
    assert "Ask the operator" in screens(steps)[1]


def test_the_flame_view_moves_and_zooms():
    *_, zoomed = screens([("f", "100.0% of"), ("down down down right", "30.0% of"), ("up enter", "90.0% of")])
    assert "other" not in zoomed and "▏b" in zoomed and ">a" in zoomed
    assert (
        "▏" not in screens([("f", "no kernel profile"), ("down left enter up", "no kernel profile")], NoProfile())[-1]
    )


def test_a_recording_shows_the_steps_of_each_tick(tmp_path):
    feed = RecordedFeed(recording(tmp_path / "a.rec", (10, 5), (5, 2)), ())
    steps = [("b right", " 200 ms"), ("s", "backward, 100 ms a step"), ("", "iiifff")]
    at_end, *_ = screens(steps, feed, size=(120, 30), first="▁▆▆▆▆▆")
    assert " 498 ms" in at_end


def test_a_tiny_terminal_still_shows_the_worst_verdict():
    assert "STALL" in screens([], size=(40, 10))[0]


class WithGpus(OneAnswer):
    def run(self, on_answer, on_error):
        gpus = [Gpu(address=f"0000:1{n}:00.0", index=n, utilisation=1.0, sm_active=0.12, reasons=()) for n in range(8)]
        gpus.append(Gpu(address="0000:2a:00.0", index=8, reasons=("power brake",)))
        narrow = PcieLink(speed_gts=32, width=8, max_speed_gts=32, max_width=16)
        devices = (
            PciDevice(address="0000:00:01.0", role="bridge", redirects=True),
            PciDevice(address="0000:10:00.0", role="gpu", parent="0000:00:01.0", numa_node=1),
            PciDevice(address="0000:10:00.1", role="nic", parent="0000:00:01.0", name="mlx5_3", link=narrow),
        )
        held = rank(running=0.5, cpu_wait=0.5, holders=(Holder(pid=9, name="hog", wait_s=0.5),))
        on_answer(Player().play(5, job(held), Gpus(gpus=tuple(gpus)), Pci(devices=devices)).answer())


def test_gpus_show_the_troubled_one_first_and_the_topology_their_neighbours():
    steps = [("", "GPU 8: power brake"), ("g", "7 17:00.0"), ("t", "NUMA node 1")]
    _, overview, gpus, topology = screens(steps, WithGpus())
    assert gpus.index("8 2a:00.0") < gpus.index("0 10:00.0") and "9 GPUs: 100% busy, 12% SM active" in overview
    assert re.search(r"0 10:00.0 +100% +12% +- +-", gpus) and "power brake" in gpus
    assert "32 GT/s x8 of 32 GT/s x16" in topology
    assert "NIC mlx5_3 (PIX)" in topology and "ACS redirects" in topology and "└ 0000:10:00.1" in topology


def test_it_travels_through_a_recording(tmp_path):
    with Recorder(tmp_path / "a", budget=StoreConfig(calm_detail_hours=0)) as recorder:
        recorder.play(400, CALM).play(10, THROTTLED, profile((9, "early"))).play(100, CALM)
        recorder.play(30, CROWDED, profile((9, "late"))).play(30, CALM)

    def clock(second):
        return local_time(START + second)

    steps = [
        ("left left", clock(538)),
        ("less_than_sign", clock(478)),
        ("left_square_bracket", clock(403)),
        ("f", "early"),
        ("escape left_square_bracket", "no earlier verdict"),
        ("right_square_bracket", clock(513)),
        ("b", "digest"),
        ("right", clock(120)),
        (f"colon {' '.join(at(405))} enter", clock(405)),
        ("colon q enter", "'q' is not a time"),
        ("space", clock(406)),
        ("l", clock(570)),
        ("right", "ends here"),
    ]
    seen = screens(steps, RecordedFeed(tmp_path / "a", ()), first=clock(540))
    assert ["cpu-contention" in screen for screen in seen[:4]] == [True, True, False, False]
    assert "cpu-quota" in seen[3] and "late" not in seen[4] and "No stall" in seen[-1]
