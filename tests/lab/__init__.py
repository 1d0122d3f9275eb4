"""The fault lab: stages faults on this machine and in emulated guests, and scores the verdicts. See docs/lab.md.

Beside the scenarios, it has these checks. Each name is a pattern for `make lab ARGS=...`.

- `price.*`: a stall's `lost.share` against the job's own step times, for each fault at three strengths. It may be
  5 points off for one process and for PyTorch, and else 10.
- `python.*`: each function's share against py-spy's, on every Python that can be had; 3 points.
- `torch-*`: a CNN with DataLoader workers, alone and as two ranks under each launcher, which the daemon has to find.
- `step-time.*`: the median step and the phases against the job's own clock; 3% and 5 points.
- `steps-*`: loops that slow down or save often, and ones that only seem to.
- `failure.*`: hangs and crashes on a rank that the seed draws. It alone must be named, within 30 s or 5 s.
- `server-*`: a fault under a real server and a load generator. The added latency may be 25% off the client's.
- `request-time.*`: p50 and p99 against the client's clock; 10% or 0.5 ms, and the exact count.
- `latency.*`: more load, longer replies and hangs of real servers, and their look-alikes.
- `harmless`: 200 daemons attach to one job under seccomp, and are killed or stopped. Its losses must not change.
- `cuda.*`: host delays on the simulated GPU, with NVML's utilisation (`.nvml`), as a MIG slice (`.mig`) or shared
  (`.shared`). A cost may be 5 points off, and a hidden delay must get no verdict. The first installs 5.3 GB.

A container in the lab is a set of PID, mount, network, IPC and UTS namespaces.
"""
