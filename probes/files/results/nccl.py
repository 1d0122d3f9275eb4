"""Gives a `Measure` of each nccl-tests run: its bus bandwidth at the largest size, as small sizes show only latency."""

from stallwatch.probes.files.collectives.nccl_tests import NcclTests, Run
from stallwatch.probes.files.results.reading import Results
from stallwatch.schema.acceptance import Measure
from stallwatch.text import size

_TYPE_BYTES = {"half": 2, "bfloat16": 2, "float": 4, "int32": 4, "uint32": 4, "double": 8, "int64": 8, "uint64": 8}


def _collective(run: Run, cells: dict[str, str]) -> str:
    """Infers the collective from a run's columns, since nccl-tests before 2.17 does not log its name."""
    reduces, rooted = cells.get("redop", "none") != "none", cells.get("root", "-1") != "-1"
    split = int(cells["count"][:18]) * _TYPE_BYTES.get(cells.get("type", ""), 1) < int(cells["size"][:18])
    no_in_place = run.largest[-1] == "N/A" and cells.get("#wrong", "N/A") != "N/A"
    if no_in_place and not rooted:
        return "alltoall" if split else "sendrecv"
    if reduces:
        return "reduce" if rooted else "reduce_scatter" if split else "all_reduce"
    if rooted or not split:
        return "gather or scatter" if split else "broadcast" if rooted else "sendrecv"
    return "alltoall" if len(run.largest) < len(run.columns) else "all_gather"


def _bytes(size_bytes: int) -> str:
    return size(size_bytes) if size_bytes >= 1024 and size_bytes.bit_count() == 1 else f"{size_bytes} B"


def _measure(run: Run) -> Measure:
    """Returns the run's bandwidth, with the settings that make runs comparable. Raises if its row is garbled."""
    columns = [name for name in run.columns if name != "redop" or len(run.largest) == len(run.columns)]
    cells = dict(reversed(list(zip(columns, run.largest, strict=True))))  # out of place comes first
    sizes = sorted({size_bytes for size_bytes, _ in run.rows if size_bytes})
    # Rows may be torn, so the smallest size and the step are taken as they were asked for.
    shape = {"ranks": run.ranks, "hosts": len(run.hosts), "largest size": _bytes(sizes[-1]), "type": cells.get("type")}
    shape |= {"smallest size": _bytes(run.least_bytes or sizes[0]), "step": run.step}
    alone = run.ranks == 1  # it has no bus
    if not 0 <= (value := float(cells["algbw" if alone else "busbw"])) < 1e9:
        raise ValueError(value)
    return Measure(
        kind="nccl-tests",
        name=f"{run.name or _collective(run, cells)} {'algbw' if alone else 'busbw'}",
        unit="GB/s",
        shape={name: str(value) for name, value in shape.items() if value},
        values=(value,),
    )


class NcclResults(NcclTests):
    """Reads nccl-tests as `NcclTests` does, and also gives each run's measure or failure."""

    def finish(self) -> Results | None:
        if not (reading := super().finish()):
            return None
        results = Results(reading.facts)
        for run in self.runs:
            if run.wrong:
                results.failures.append(f"{run.name or 'nccl-tests'} found wrong values")
            elif not run.rows and (run.columns or run.ranks):
                results.failures.append(f"{run.name or 'a run of nccl-tests'} began, and gave no result")
            elif run.largest and int(run.largest[0][:18]):
                try:
                    results.measures.append(_measure(run))
                except (KeyError, ValueError):
                    results.failures.append(f"the last row of {run.name or 'nccl-tests'} is garbled")
        return results
