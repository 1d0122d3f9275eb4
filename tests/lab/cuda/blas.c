// A stand-in for libcublas.so.13. Like the real one, it launches past libcudart, so probes there do not see it.
#include <stdlib.h>

#include "driver.h"

#define FLOPS_PER_NS 50000

int cublasCreate_v2(void **handle) { return !(*handle = malloc(1)); }
int cublasGetMathMode(void *handle, int *mode) { return *mode = 0; }

int cublasSgemm_v2(void *handle, int transpose_a, int transpose_b, int m, int n, int k)
{
	rig_launch(2ULL * m * n * k / FLOPS_PER_NS);
	return 0;
}
