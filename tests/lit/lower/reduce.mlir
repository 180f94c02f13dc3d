// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --strict-whitespace --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 | FileCheck %s --check-prefix CUDA

// The squares are never stored. The accumulator is four registers wide, which hides the latency of an
// addition, and its lanes are folded only after the loop.
// CPU-LABEL: @reduce_0(
// CPU: scf.for %i1
// CPU: %[[X:.+]] = llvm.load %in0_ptr{{.*}} -> vector<32xf32>
// CPU-NEXT: %[[SQUARE:.+]] = arith.mulf %[[X]], %[[X]]
// CPU: arith.addf {{.*}}, %[[SQUARE]] : vector<32xf32>
// CPU-NOT: vector.shuffle
// CPU: {{^    [}]}}
// CPU: vector.shuffle
// CPU-NOT: llvm.func
//
// On a GPU, a team of 8 threads loads a row in vectors, and needs 3 shuffles and no shared memory.
// CUDA: shared bytes: 0
// CUDA-LABEL: @reduce_0(
// CUDA: %[[X:.+]] = llvm.load %in0_ptr{{.*}} -> vector<4xf32>
// CUDA-NEXT: arith.mulf %[[X]], %[[X]]
// CUDA-COUNT-3: nvvm.shfl.sync bfly
// CUDA-NOT: {{nvvm.shfl|nvvm.barrier0|llvm.func}}
func.func @sum_of_squares(%x: tensor<8x128xf32>) -> tensor<8xf32> {
  %s = "tj.mul"(%x, %x) : (tensor<8x128xf32>, tensor<8x128xf32>) -> tensor<8x128xf32>
  %y = "tj.reduce"(%s) {axes = array<i64: 1>, kind = "sum"} : (tensor<8x128xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
