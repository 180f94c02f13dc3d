// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 | FileCheck %s --check-prefix CUDA

// A short row is sorted by a network in registers. Its keys and indices are packed into float64s.
// CPU-LABEL: in0: tensor<4x32xui32>
// CPU-NEXT: @sort_0(
// CPU: arith.shli {{.*}} : vector<4xi64>
// CPU: llvm.call @sorting_network_8_float64(
// CPU-NOT: @quicksort
// CPU: @sorting_network_8_float64(
// CPU-NOT: scf.
// CPU: arith.cmpf olt, {{.*}} : vector<4xf64>
//
// A GPU counts in shared memory, and needs no merge.
// CUDA-LABEL: in0: tensor<4x32xui32>
// CUDA-NEXT: @sort_0(
// CUDA: llvm.store %in0_val, %shared_ptr
// CUDA: nvvm.barrier0
// CUDA: scf.for
// CUDA: llvm.load %shared_ptr
// CUDA-NOT: scf.while
func.func @short_rows(%x: tensor<4x32xui32>) -> tensor<4x32xi64> {
  %y = "tj.argsort"(%x) {count = "32"} : (tensor<4x32xui32>) -> tensor<4x32xi64>
  return %y : tensor<4x32xi64>
}

// -----

// A long row gets a quicksort, which partitions a vector with one permutation.
// CPU-LABEL: in0: tensor<1x2000xui16>
// CPU: llvm.call @quicksort_float64(
// CPU: llvm.call @partition_float64(
// CPU: "llvm.x86.avx2.permd"
//
// On a GPU, one launch merges all 8 tiles by binary search.
// CUDA-LABEL: blocks: 8, threads: 256
// CUDA: @sort_0_next(
// CUDA: scf.while
// CUDA: arith.shrsi {{.*}}, %c1_i64
// CUDA: @sort_0_next_next(
// CUDA-NOT: scf.while
func.func @long_row(%x: tensor<1x2000xui16>) -> tensor<1x2000xi64> {
  %y = "tj.argsort"(%x) {count = "2000"} : (tensor<1x2000xui16>) -> tensor<1x2000xi64>
  return %y : tensor<1x2000xi64>
}
