"""`analyze` on the output of dcgmi, nvidia-smi's summaries, amd-smi and rocm-smi."""

import json

import pytest

from stallwatch.signatures import amd, dcgm, tools
from support import tool_output as out
from support.files import ends, of_texts, raised, smi
from support.tool_output import DEAD, EMPTY, IDLE, SPINS, eight, smi_table

# By signature: a message as DCGM words it, and how its case ends.
DCGM_MESSAGES = {
    "lost": ("GPU 2 has fallen off the bus", "drain"),
    "worn-memory": (out.REMAP_FAILED, "drain"),
    "wrong-memory": ("GPU 2 Found 12 faulty memory elements on GPU 2", "drain"),
    "uncorrectable": ("Detected 1 volatile double-bit ECC error(s) in GPU 2. Drain the GPU and reset it.", "drain"),
    "fatal-xid": ("Detected XID 119 for GPU 2", "drain"),
    "recovery": ("GPU 2 requires a reset to recover from a fault. Recovery action: 1 (GPU_RESET).", "drain"),
    "nvlink": ("GPU 2's NvLink link 5 is currently down", "risk"),
    "nvlink-errors": ("Detected 9 nvlink_replay_error_count_total NvLink errors on GPU 2's NVLink", "risk"),
    "remap-pending": ("GPU 2 had memory errors and row remappings are pending", "risk"),
    "inforom": ("A corrupt InfoROM has been detected in GPU 2.", "risk"),
    "fabric": ("GPU 2: Fabric State is In Progress (2).", "risk"),
    "slow": ("Max power of 310.2 did not reach desired power minimum target_power_min_ratio of 525.0", "risk"),
    "hardware-slowdown": ("Clocks are being throttled for GPU 2. clocks_throttle_reason_hw_slowdown: hot", "drain"),
    "heat": ("GPU 2 Thermal violations totaling 13.3 seconds started at 9.7 seconds into the test", "risk"),
    "power-cap": ("GPU 2 Thermal violations totaling 0.0 seconds started at 30.0 seconds into the test", "note"),
    "pcie-replays": ("Detected more than 8 PCIe replays per minute for GPU 2 : 99", "risk"),
    "pcie-slow": ("GPU 2 is running at PCI link width 8X, which is below the minimum allowed", "risk"),
    "harmless": ("Detected 13 xid_errors for GPU 2", "note"),
    "setup": ("Persistence mode for GPU 2 is disabled. Enable persistence mode by running nvidia-smi", "note"),
}


def verdicts(result):
    return [(one.case, "drain" if one.drain else one.kind, one.subject) for one in result.verdicts]


@pytest.mark.parametrize("signature", dcgm.MESSAGES, ids=lambda one: one.id)
def test_each_message_of_dcgm(tmp_path, signature):
    message, end = DCGM_MESSAGES[signature.id.removeprefix("dcgm-")]
    (verdict,) = (result := of_texts(tmp_path, out.diag_3(message))).verdicts
    assert ends(result)[signature.case] == end
    assert verdict.summary == signature.what.format(device="GPU 2", test="Diagnostic")


@pytest.mark.parametrize(
    "layout",
    [
        out.diag_4,
        out.health,
        out.health_json,
        lambda message: f"| Overall Health | Failure |\n| GPU ID: 2 | Failure |\n| | {message} |\n",
        lambda message: out.diag(("Page Retirement/Row Remap", "Fail"), ("Error", message)),
        lambda message: out.diag_3(message).split("\n", 6)[6],
        lambda message: out.diag_json(message, 2),
        lambda message: out.diag_json(message, 3, indent=None),
        lambda message: out.diag_json(message, 4)[:-20],
    ],
)
def test_each_layout_of_dcgm_gives_the_whole_message(tmp_path, layout):
    result = of_texts(tmp_path, layout(out.REMAP_FAILED))
    assert verdicts(result) == [("gpu-fault", "drain", "GPU 2")]
    assert [one.value for one in result.verdicts[0].evidence] == [out.REMAP_FAILED]


def test_a_message_may_be_cut_at_any_place(tmp_path):
    rows = [
        row for at in range(45) for row in (("Memtest", "Fail"), ("Warning", f"GPU {at} {'.' * at} memory mismatch"))
    ]
    assert [verdict.drain for verdict in of_texts(tmp_path, out.diag(*rows)).verdicts] == [True] * 45


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (out.diag(("Inforom", "Pass"), ("PCIe", "Skip - All"), ("Info", "GPU 0 had 0 PCIe replays")), []),
        (out.health(), []),
        (out.diag(("Graphics Processes", "Fail")), [("host-tuning", "note", "Graphics Processes")]),
        (out.diag_4("Error using CUDA API cudaMalloc: out of memory"), [("host-tuning", "note", "memory")]),
        (out.diag_4("Inforom: Something new", "software"), [("gpu-fault", "risk", "GPU 2")]),
        (out.diag_4("Something new", "software"), [("host-tuning", "note", "software")]),
        (out.diag_4("GPU 2 Thermal violations totaling 2.0 s", status="Pass"), [("gpu-throttle", "note", "GPU 2")]),
        (out.health("Something new", status="Warning"), [("gpu-fault", "note", "GPU 2")]),
        (out.diag(("pcie", "Fail"), ("", "GPU1: Fail")), [("pcie-link", "risk", "GPU 1")]),
        (out.diag(("Targeted Power", "Fail - GPU: 1")), [("gpu-throttle", "risk", "GPU 1")]),
        (out.diag_3("Something new", "Memtest"), [("gpu-fault", "risk", "GPU 2")]),
    ],
)
def test_dcgm_without_a_known_fault(tmp_path, text, expected):
    result = of_texts(tmp_path, text)
    assert verdicts(result) == expected and "gpu-fault" not in result.ruled_out


GPU_5 = "0000:15:00.0"
HOT = {"temp": "88C", "watts": "420W"}


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (eight(SPINS, g5=IDLE), ("gpu-starved", "risk", GPU_5)),
        (eight(g5=IDLE), ("gpu-starved", "risk", GPU_5)),
        (eight(SPINS, g5=EMPTY), ("gpu-starved", "risk", "0000:10:00.0")),
        (eight(g5=DEAD), ("gpu-fault", "drain", GPU_5)),
        (eight(SPINS, g5={"ecc": "2"}), ("gpu-fault", "drain", GPU_5)),
        (eight(g5={"fan": "ERR!", "watts": "ERR!"}), ("gpu-fault", "risk", GPU_5)),
        (eight(g5={"watts": "ERR!"}), ("gpu-fault", "note", GPU_5)),
        (eight(g5=HOT), ("gpu-throttle", "risk", GPU_5)),
        (eight(g5={"limit": "300W", "watts": "299W"}), ("gpu-throttle", "risk", GPU_5)),
    ],
)
def test_a_fault_in_the_table(tmp_path, gpus, expected, old):
    assert verdicts(of_texts(tmp_path, smi_table(gpus, old=old))) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        smi_table(eight(g5=EMPTY)),
        smi_table(eight(g5=IDLE | {"pid": 91000})),
        smi_table(eight(g5=IDLE | {"mib": 9000})),
        smi_table([{}] * 4 + [IDLE] * 4),
        smi_table(eight(IDLE)),
        smi_table(eight(SPINS | {"mib": 1, "pid": None})),
        smi_table([SPINS]),
        smi_table(eight({"temp": "86C"})),
        smi_table([{}, {"limit": "300W", "watts": "299W"}]),
        smi_table(eight(IDLE | {"mib": 1, "pid": None}, g5={"temp": "84C", "util": "99%"})),
        smi_table(eight(g5={"name": "Acme 4", "limit": "70W", "watts": "69W"})),
        smi_table(eight({"util": "N/A", "watts": "90W", "mig": "Enabled", "ecc": "On"})),
        smi_table(eight(g4=IDLE)) + smi_table(eight(g5=IDLE)),
        smi_table(eight()) * 4 + smi_table(eight(SPINS)),
        out.dmon(100, 45),
        out.smi_csv(
            "100 %, 120 W, 700 W", "100 %, 120 W, 700 W", header="utilization.gpu [%], power.draw, power.limit"
        ),
        out.amd_table((0, 700, 100), (0, 690, 100)),
        out.amd_monitor(),
        out.amd_values("ECC:", "    TOTAL_CORRECTABLE_COUNT: 90", "    TOTAL_UNCORRECTABLE_COUNT: N/A"),
        out.amd_values("RETIRED:", "    STATUS: RESERVED", "PENDING: No bad pages found."),
        out.amd_values("XGMI_ERR: AMDSMI_XGMI_STATUS_NO_ERRORS", "HBM_THERMAL_VIOLATION_STATUS: NOT ACTIVE"),
        out.xgmi("UUX", "UXU"),
        out.xgmi("DDD", "DDD"),
        out.rocm_ras(90, 0),
        out.rocm_table(700),
        out.rocm_table(140, vram=0),
    ],
    ids=lambda text: "",
)
def test_a_look_alike_is_read_and_quiet(tmp_path, text):
    assert verdicts(of_texts(tmp_path, text)) == []


def test_the_last_of_two_tables_names_the_idle_gpu_and_its_process(tmp_path):
    (verdict,) = of_texts(tmp_path, smi_table(eight()) + smi_table(eight(SPINS, g5=IDLE))).verdicts
    assert verdict.summary.startswith(f"GPU 5 ({GPU_5})") and "--pid 7005" in verdict.remedy


def test_errors_that_a_later_table_lacks_are_a_note(tmp_path):
    assert verdicts(of_texts(tmp_path, smi_table(eight(g5=DEAD)) + smi_table(eight()))) == [
        ("gpu-fault", "note", GPU_5)
    ]


def test_rows_without_their_header_are_read(tmp_path):
    rows = "".join(smi_table(eight(g5=DEAD)).splitlines(keepends=True)[24:27])
    assert verdicts(of_texts(tmp_path, rows)) == [("gpu-fault", "drain", GPU_5)]


def test_a_table_counts_beside_a_lost_gpu_and_gives_way_to_the_query(tmp_path):
    lost = "Unable to determine the device handle for GPU7: 0000:99:00.0: Unknown Error\nNo devices were found\n"
    assert {one.subject for one in of_texts(tmp_path, lost + smi_table([{"ecc": "1"}])).verdicts} == {
        "0000:99:00.0",
        "0000:10:00.0",
    }
    assert not raised(of_texts(tmp_path, smi_table([SPINS] * 2), smi("10") + smi("11")))


SMI_MESSAGES = {
    "smi-no-devices": "No devices were found",
    "smi-inforom": "WARNING: infoROM is corrupted at gpu 0000:3B:00.0",
    "smi-version-mismatch": "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 550.90",
    "smi-no-driver": "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
    "smi-no-access": "Failed to initialize NVML: Unknown Error",
}


@pytest.mark.parametrize("signature", tools.SMI_MESSAGES, ids=lambda one: one.id)
def test_each_error_of_nvidia_smi(tmp_path, signature):
    (verdict,) = of_texts(tmp_path, f"$ nvidia-smi\n{SMI_MESSAGES[signature.id]}\n").verdicts
    assert (verdict.kind, verdict.drain) == (signature.severity, False)
    assert verdict.summary == signature.what.format(address="0000:3b:00.0")


@pytest.mark.parametrize(
    ("text", "case"),
    [
        (
            out.smi_csv(
                "0, 0x0000000000000004", "1, 0x0000000000000088", header="index, clocks_throttle_reasons.active"
            ),
            "gpu-throttle",
        ),
        ("$ nvidia-smi --query-gpu=index,gpu_recovery_action --format=csv,noheader\n0, None\n1, Reset\n", "gpu-fault"),
        (out.smi_csv("Acme, 0", "Acme, 2", header="name, ecc.errors.uncorrected.volatile.total"), "gpu-fault"),
    ],
)
def test_a_fault_in_the_columns_of_a_query(tmp_path, text, case):
    assert verdicts(of_texts(tmp_path, text)) == [(case, "drain", "GPU 1")]


AMD_OUTPUTS = {
    "amd-smi-uncorrectable": json.dumps([{"gpu": 2, "ecc": {"total_uncorrectable_count": 3}}], indent=4),
    "amd-smi-bad-pages": out.amd_values("UN_RES:", "    STATUS: UNRESERVABLE"),
    "amd-smi-pending-pages": out.amd_values("PENDING:", "    STATUS: PENDING"),
    "amd-smi-xgmi-errors": out.amd_values("XGMI_ERR: AMDSMI_XGMI_STATUS_MULTIPLE_ERRORS"),
    "amd-smi-heat": out.amd_values("THROTTLE:", "    HBM_THERMAL_VIOLATION_STATUS: ACTIVE"),
    "amd-smi-xgmi-down": out.xgmi("UUX", "UUX", "UDX"),
    "amd-smi-xgmi-down-on-all": out.xgmi("UDX", "UDX"),
    "rocm-smi-uncorrectable": out.rocm_ras(0, 3),
    "rocm-smi-bad-pages": out.rocm("GPU[2]: \tALL PAGES INFO", "   0x1a2b   0x1000   unreservable"),
    "rocm-smi-pending-pages": out.rocm("GPU[2]: \tALL PAGES INFO", "   0x1a2b   0x1000   pending"),
    "rocm-smi-xgmi-errors": out.rocm("GPU[2]\t\t: XGMI Error count: 2 (Multiple errors detected since last read)"),
}


@pytest.mark.parametrize("signature", amd.SIGNATURES, ids=lambda one: one.id)
def test_each_signature_of_amd(tmp_path, signature):
    result = of_texts(tmp_path, AMD_OUTPUTS[signature.id])
    assert verdicts(result) == [(signature.case, signature.severity, signature.subject.format(device="GPU 2"))]
    assert result.verdicts[0].summary == signature.what.format(device="GPU 2", errors=3)


def _amd_json(watts):
    figures = {"gfx": (100, "%"), "power_usage": (watts, "W"), "pwr_cap": (750, "W")}
    gpu = {name: {"value": value, "unit": unit} for name, (value, unit) in figures.items()}
    return json.dumps([{"gpu": index, "hotspot_temperature": 50} | gpu for index in range(2)], indent=4)


@pytest.mark.parametrize(
    "text",
    [
        *(out.rocm_table(190, layout) for layout in out.ROCM_LAYOUTS),
        out.amd_monitor(watts=190),
        out.amd_table((0, 190, 100), (0, 190, 100)),
        _amd_json(190),
    ],
    ids=lambda text: "",
)
def test_amd_gpus_that_spin(tmp_path, text):
    (verdict,) = of_texts(tmp_path, text).verdicts
    assert (verdict.case, [one.value for one in verdict.evidence]) == ("gpu-starved", [100, 190, 750])


@pytest.mark.parametrize("version", [3, 4])
def test_dcgm_json_with_its_keys_in_another_order(tmp_path, version):
    text = out.diag_json(out.REMAP_FAILED, version)
    backwards = json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    (expected,) = of_texts(tmp_path, text).verdicts
    (verdict,) = of_texts(tmp_path, json.dumps(backwards, indent=1)).verdicts
    assert (verdict.summary, verdict.drain) == (expected.summary, True)
