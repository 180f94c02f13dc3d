// RUN: tenjit opt %s --passes lower --target x86-64-v3 --weights q8_0 | FileCheck %s --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 --weights q8_0 | FileCheck %s --check-prefix CUDA

// The weights stay integers until a whole block has been summed. AVX2 multiplies bytes in pairs.
// CPU-LABEL: @quantized_matmul_1(
// CPU: llvm.intr.prefetch
// CPU-COUNT-8: llvm.load %in3_ptr{{.*}} -> vector<8xi32>
// CPU-NOT: arith.sitofp
// CPU-COUNT-8: "llvm.x86.avx2.pmadd.ub.sw"
// CPU: "llvm.x86.avx2.pmadd.wd"
// CPU-NEXT: arith.sitofp
//
// A GPU takes four bytes in each `dp4a`, and a team of threads splits K.
// CUDA-LABEL: @quantized_matmul_1(
// CUDA: scf.for
// CUDA-NOT: arith.sitofp
// CUDA-COUNT-8: "llvm.nvvm.idp4a.u.s"
// CUDA-NEXT: arith.sitofp
// CUDA: nvvm.shfl.sync bfly
func.func @q8(%x: tensor<1x64xf32>) -> tensor<1x256xf32> {
  %w = "tj.weight"() {key = "w"} : () -> tensor<64x256xf32>
  %y = "tj.matmul"(%x, %w) : (tensor<1x64xf32>, tensor<64x256xf32>) -> tensor<1x256xf32>
  return %y : tensor<1x256xf32>
}
