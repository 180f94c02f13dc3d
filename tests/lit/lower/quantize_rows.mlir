// RUN: tenjit opt %s --passes lower --target x86-64-v3 --precision int8 | FileCheck %s --check-prefix CPU

// A run of 64 goes through six butterflies in registers. The product is of bytes, and its sums are
// scaled as the tile is stored.
// CPU-LABEL: @quantize_rows_0(
// CPU-COUNT-6: llvm.intr.fmuladd{{.*}} -> vector<64xf32>
// CPU: arith.trunci {{.*}} to vector<64xi8>
// CPU-LABEL: llvm.func internal @microkernel_16_uint8_by_int8{{.*}}scaled
// CPU: "llvm.x86.avx2.pmadd.ub.sw"
// CPU: arith.sitofp
// CPU: llvm.intr.fmuladd
func.func @int8(%x: tensor<6x64xf32>) -> tensor<6x64xf32> {
  %w = "tj.weight"() {key = "w"} : () -> tensor<64x64xf32>
  %y = "tj.matmul"(%x, %w) : (tensor<6x64xf32>, tensor<64x64xf32>) -> tensor<6x64xf32>
  return %y : tensor<6x64xf32>
}
