// Declares what the stand-ins for CUDA's runtime and for cuBLAS ask of the stand-in driver.
#pragma once
#include <stddef.h>

typedef unsigned long long u64;

// Queues work that takes `ns` at the nominal speed. It blocks while the queue is full.
void rig_launch(u64 ns);
// Queues a kernel that also waits until each of the ranks has entered the collective of this number.
void rig_launch_collective(u64 ns, volatile u64 *entered, int ranks, u64 number);
// Returns the moment at which all that is queued now will have run.
u64 rig_queue_end(void);
u64 rig_now(void);
void rig_wait_until(u64 moment);
