// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 | FileCheck %s --check-prefix CUDA

// There is no im2col. The CPU's microkernel reads the image where it lies, through a table of
// addresses that has an entry for each of the 9 taps and 6 rows.
// CPU-LABEL: @conv_0(
// CPU: %[[TABLE:.+]] = llvm.alloca %c54_i64 x i64
// CPU-NOT: llvm.load %in1_ptr
// CPU: llvm.call @microkernel_{{.*}}(%[[TABLE]], %c1_i64, %c9_i64, %c16_i64,
// CPU: llvm.store {{.*}}, %out0_ptr{{.*}} : vector<16xf32>
// CPU-NOT: tasks:
//
// A GPU gathers the image straight into shared memory, 16 bytes at a time. Padding is a copy of no
// bytes, which fills with zeros.
// CUDA-LABEL: @conv_0(
// CUDA: %[[BYTES:.+]] = arith.select {{.*}}, %c16_i32, %c0_i32
// CUDA: "llvm.nvvm.cp.async.cg.shared.global.16.s"(%shared_ptr{{.*}}, %in1_ptr{{.*}}, %[[BYTES]])
// CUDA: llvm.intr.fmuladd
// CUDA-NOT: llvm.func
func.func @strided(%x: tensor<1x12x12x16xf32>) -> tensor<1x6x6x16xf32> {
  %w = "tj.weight"() {key = "w"} : () -> tensor<3x3x16x16xf32>
  %y = "tj.conv"(%x, %w) {dilations = array<i64: 1, 1>, groups = 1 : i64, pad_after = ["1", "1"], pad_before = ["1", "1"], strides = array<i64: 2, 2>} : (tensor<1x12x12x16xf32>, tensor<3x3x16x16xf32>) -> tensor<1x6x6x16xf32>
  return %y : tensor<1x6x6x16xf32>
}
