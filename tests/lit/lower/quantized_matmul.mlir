// RUN: tenjit opt %s --passes lower --target x86-64-v3 --weights q8_0 | FileCheck %s --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 --weights q8_0 | FileCheck %s --check-prefix CUDA

// The weights stay integers until a whole block has been summed. AVX2 multiplies nibbles in pairs.
// CPU-LABEL: @quantized_matmul_1(
// CPU: llvm.intr.prefetch
// CPU-COUNT-8: llvm.load %in3_ptr{{.*}} -> vector<8xi32>
// CPU-NOT: arith.sitofp
// CPU-COUNT-16: "llvm.x86.avx2.pmadd.ub.sw"
// CPU-COUNT-2: "llvm.x86.avx2.pmadd.wd"
// CPU-NEXT: arith.addi
// CPU-NEXT: arith.sitofp
//
// A GPU loads four columns' words in 128 bits, and takes four bytes in each `dp4a`. A team of threads
// splits K.
// CUDA-LABEL: @quantized_matmul_1(
// CUDA: scf.for
// CUDA-COUNT-8: llvm.load {{.*}} {alignment = 16 : i64} : !llvm.ptr -> vector<4xi32>
// CUDA-NOT: arith.sitofp
// CUDA-COUNT-32: "llvm.nvvm.idp4a.u.s"
// CUDA: arith.sitofp
// CUDA: nvvm.shfl.sync bfly
func.func @q8(%x: tensor<1x64xf32>) -> tensor<1x256xf32> {
  %w = "tj.weight"() {key = "w"} : () -> tensor<64x256xf32>
  %y = "tj.matmul"(%x, %w) : (tensor<1x64xf32>, tensor<64x256xf32>) -> tensor<1x256xf32>
  return %y : tensor<1x256xf32>
}

// -----

// Rows that pick their matrices. A CPU unpacks a matrix's block once, and walks the list of its rows.
// CPU-LABEL: @quantized_matmul_2(
// CPU: scf.if
// CPU-COUNT-8: llvm.load %in{{[0-9]}}_ptr{{.*}} -> vector<8xi32>
// CPU: scf.while
// CPU: "llvm.x86.avx2.pmadd.ub.sw"
//
// CUDA-LABEL: @quantized_matmul_2(
// CUDA-COUNT-32: "llvm.nvvm.idp4a.u.s"
// CUDA-NOT: "llvm.nvvm.idp4a.u.s"
func.func @stack(%x: tensor<3x1x64xf32>, %picks: tensor<3xi64>) -> tensor<3x1x6xf32> {
  %w = "tj.weight"() {key = "w"} : () -> tensor<4x6x64xf32>
  %0 = "tj.check_index"(%picks) {extent = "4"} : (tensor<3xi64>) -> tensor<3xi64>
  %1 = "tj.gather"(%w, %0) {axis = 0 : i64} : (tensor<4x6x64xf32>, tensor<3xi64>) -> tensor<3x6x64xf32>
  %2 = "tj.view"(%1) {index = ["i0", "i2", "i1"]} : (tensor<3x6x64xf32>) -> tensor<3x64x6xf32>
  %y = "tj.matmul"(%x, %2) : (tensor<3x1x64xf32>, tensor<3x64x6xf32>) -> tensor<3x1x6xf32>
  return %y : tensor<3x1x6xf32>
}

// -----

// With AVX2, six rows make a tile, whose sums of both nibbles stay in int16 lanes for a block.
// CPU-LABEL: @quantized_matmul_1(
// CPU-COUNT-12: "llvm.x86.avx2.pmadd.ub.sw"
// CPU-NOT: "llvm.x86.avx2.pmadd.ub.sw"
// CPU-COUNT-12: "llvm.x86.avx2.pmadd.wd"
//
// Many rows go to a GPU's tensor cores. A block of K is one `mma` for each 16 columns and 8 rows.
// CUDA-LABEL: @quantized_matmul_1(
// CUDA: scf.for
// CUDA-COUNT-8: "llvm.nvvm.mma.m16n8k32.row.col.u8.s8"
// CUDA-NOT: {{llvm.nvvm.mma|idp4a|arith.sitofp}}
// CUDA: nvvm.barrier0
func.func @prompt(%x: tensor<40x256xf32>) -> tensor<40x64xf32> {
  %w = "tj.weight"() {key = "w"} : () -> tensor<256x64xf32>
  %y = "tj.matmul"(%x, %w) : (tensor<40x256xf32>, tensor<256x64xf32>) -> tensor<40x64xf32>
  return %y : tensor<40x64xf32>
}
