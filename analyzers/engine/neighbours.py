"""Keeps a job's noisy neighbours from being listed as victims.

The probe drops them as jobs while a real job is at work. A period can also hold the time before and after that job.
"""

from collections.abc import Collection

from msgspec.structs import replace

from stallwatch.schema.verdicts import Answer


def without_neighbours(answer: Answer, wanted: Collection[str]) -> Answer:
    """Returns the answer without the busy programs that took a real job's CPUs or disk, unless they are `wanted`."""
    jobs = answer.signals.jobs or ()
    real = {job.id for job in jobs if job.origin != "busiest" or job.id.startswith("slurm:")}
    culprits = {verdict.culprit for verdict in answer.verdicts if verdict.job in real and verdict.lost}
    overlapping = {other for job in jobs if job.id in real for other in job.overlaps}
    noisy = {job.id for job in jobs if job.name in culprits} - real - overlapping - set(wanted)
    if not noisy:
        return answer
    verdicts = tuple(verdict for verdict in answer.verdicts if verdict.job not in noisy)
    only_theirs = {verdict.case for verdict in answer.verdicts} - {verdict.case for verdict in verdicts}
    return replace(
        answer,
        verdicts=verdicts,
        ruled_out=(*answer.ruled_out, *sorted(only_theirs)),
        signals=replace(answer.signals, jobs=tuple(job for job in jobs if job.id not in noisy)),
    )
