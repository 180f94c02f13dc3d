// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 | FileCheck %s --check-prefix CUDA

// A scan is sequential along its axis, so vectors and threads run across the other axis.
// CPU-LABEL: in0: tensor<100x32xf32>
// CPU-NEXT: @scan_0(
// CPU: %[[X:.+]] = llvm.load %in0_ptr{{.*}} -> vector<8xf32>
// CPU: arith.addf {{.*}}, %[[X]]
// CPU: llvm.store {{.*}}, %out0_ptr{{.*}} : vector<8xf32>
//
// CUDA-LABEL: in0: tensor<100x32xf32>
// CUDA-NEXT: @scan_0(
// CUDA-NOT: nvvm.shfl
func.func @down_columns(%x: tensor<100x32xf32>) -> tensor<100x32xf32> {
  %y = "tj.scan"(%x) {axis = 0 : i64, kind = "sum"} : (tensor<100x32xf32>) -> tensor<100x32xf32>
  return %y : tensor<100x32xf32>
}

// -----

// Where the rows are contiguous, a CPU transposes 4 x 4 blocks in registers, and never gathers.
// CPU-LABEL: in0: tensor<4x128xf32>
// CPU-COUNT-4: llvm.load %in0_ptr{{.*}} -> vector<4xf32>
// CPU-COUNT-8: vector.shuffle
// CPU-COUNT-4: arith.addf {{.*}} : vector<4xf32>
// CPU-COUNT-8: vector.shuffle
// CPU-COUNT-4: llvm.store {{.*}}, %out0_ptr{{.*}} : vector<4xf32>
//
// A warp scans 32 elements in 5 shuffles, and a sixth passes on their total.
// CUDA-LABEL: in0: tensor<4x128xf32>
// CUDA-COUNT-5: nvvm.shfl.sync idx
// CUDA: llvm.store {{.*}}, %out0_ptr
// CUDA-NEXT: nvvm.shfl.sync idx
func.func @along_rows(%x: tensor<4x128xf32>) -> tensor<4x128xf32> {
  %y = "tj.scan"(%x) {axis = 1 : i64, kind = "sum"} : (tensor<4x128xf32>) -> tensor<4x128xf32>
  return %y : tensor<4x128xf32>
}
