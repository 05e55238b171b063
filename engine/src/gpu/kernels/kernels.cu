// All kernels of the GPU backend. Each takes a table of records and their number, and runs in blocks of THREADS.
//
// The kernels give the CPU backend's bits. Every sum has the CPU's order, each fused product is an explicit fmaf, and
// the source is compiled with --fmad=false, so that no other product is fused. There are no atomics.

#include "attention.cuh"
#include "attention_adjoint.cuh"
#include "products.cuh"
#include "recurrence.cuh"
#include "recurrence_adjoint.cuh"
#include "steps.cuh"
