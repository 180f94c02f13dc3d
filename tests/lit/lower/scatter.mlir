// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 | FileCheck %s --check-prefix CUDA

// The copy is a step of its own, which an update in place skips. A row is then updated in vectors,
// with one load of its index and no atomics.
// CPU-LABEL: @scatter_0(
// CPU: %[[X:.+]] = llvm.load %in0_ptr{{.*}} -> vector<8xf32>
// CPU: llvm.store %[[X]], %out0_ptr
// CPU-LABEL: @scatter_0_next(
// CPU: llvm.load %in1_ptr{{.*}} -> i64
// CPU: scf.for %i1
// CPU-NOT: %in1_ptr
// CPU: arith.addf %out0_val, %in2_val : vector<8xf32>
// CPU-NOT: llvm.atomicrmw
//
// Indices that are known to be distinct need no sorting on a GPU.
// CUDA-LABEL: @scatter_0(
// CUDA-LABEL: @scatter_0_next(
// CUDA-NOT: {{scf.for|nvvm.barrier0}}
// CUDA: arith.addf %out0_val, %in2_val : f32
// CUDA-NOT: {{llvm.atomicrmw|@scatter_0_next_next}}
func.func @add_rows(%x: tensor<16x64xf32>, %i: tensor<4xi64>, %u: tensor<4x64xf32>) -> tensor<16x64xf32> {
  %y = "tj.scatter"(%x, %i, %u) {distinct = true, kind = "sum"} : (tensor<16x64xf32>, tensor<4xi64>, tensor<4x64xf32>) -> tensor<16x64xf32>
  return %y : tensor<16x64xf32>
}
