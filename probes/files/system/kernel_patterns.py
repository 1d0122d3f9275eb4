"""Defines the patterns of the kernel's messages that have no signature, and lists all that decide a result."""

import re

from stallwatch.probes.files.reader import MessagePattern
from stallwatch.probes.files.system import boot_pci, kernel_reports
from stallwatch.signatures.kernel.table import SIGNATURES

_ADDRESS = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)"
XID = re.compile(rf"Xid \((?:PCI:)?{_ADDRESS}[^)\n]{{0,40}}\): (\d{{1,6}}),([^\n]{{0,400}})")
NVRM = re.compile(
    rf"NVRM: (?:GPU (?:at )?{_ADDRESS}:? (?:(?:GPU )?has fallen off the bus|(RmInitAdapter failed![^\n]{{0,40}}))"
    rf"|The NVIDIA GPU {_ADDRESS}(?s:.{{0,500}}?)fallen off the bus"
    rf"|BAR([0-5]) is 0M @ 0x0 \(PCI:{_ADDRESS}\)"
    r"|[^\n]{0,80}(Out of memory \[NV_ERR_NO_MEMORY\]))"
)
BUS_ERROR = re.compile(r"PCIe Bus Error: severity=(Correct\w+|Uncorrect\w+ \((?:Non-)?Fatal\))")
REPORTER = re.compile(rf"(\S{{1,32}}) {_ADDRESS}: (?:AER: )?$")
BOOT = re.compile(r"Linux version (\d\S*)")
DRIVER = re.compile(r"NVRM: loading NVIDIA [^\n]{0,80}?(\d{3}\.\d+(?:\.\d+)?)")
NVRM_WORDS = ("fallen off the bus", "RmInitAdapter", " is 0M @ ", "NV_ERR_NO_MEMORY")
PCI_WORDS = (": BAR ", ": reg 0x", "PCI bridge to", "] type 0", "root bus resource")
# A signature with no words of its own is searched for in the reports of others, whose lines hold these.
_REPORT_WORDS = ("+0x", "[Hardware Error]", "AER: ", "emory cgroup", "oom-kill")
_FATAL_XID = r"Xid \([^)]*\): \d+, (?:pid=\S+, (?:name=[^,]*, )?)?(?:\w+ +)?Fatal"
_NEW_ACTION = r"\): 154, .* from 0x\w+ \([^)]*\) ?to 0x\w+ \("

MESSAGES = (
    *(
        MessagePattern(one.words or _REPORT_WORDS, pattern, is_detail=not one.words)
        for one in SIGNATURES
        for pattern in (one.pattern, one.begun_by, one.ended_by)
        if pattern
    ),
    *(MessagePattern(_REPORT_WORDS, one.details, is_detail=True) for one in SIGNATURES if one.details),
    *(MessagePattern(kernel_reports.OOM_WORDS, pattern, is_detail=True) for pattern in kernel_reports.OOM_DETAILS),
    *(MessagePattern(("Xid (",), one) for one in (XID.pattern, "SXid", _FATAL_XID, _NEW_ACTION)),
    MessagePattern(NVRM_WORDS, NVRM.pattern),
    MessagePattern(("PCIe Bus Error",), REPORTER.pattern.removesuffix("$") + BUS_ERROR.pattern),
    MessagePattern(("Linux version ",), BOOT.pattern),
    MessagePattern(("NVRM: loading",), DRIVER.pattern),
    MessagePattern(PCI_WORDS, boot_pci.MESSAGE.pattern),
    MessagePattern(PCI_WORDS, r"\]: (?:can't assign|failed to assign|no space)"),
)
