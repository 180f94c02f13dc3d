// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU

// A large 3 x 3 convolution transforms its input once, in a phase of its own. The second phase
// transforms the filters, multiplies with the matmul's microkernel, and transforms back.
// CPU-LABEL: @conv_0(
// CPU: llvm.call @winograd_input_2d
// CPU-LABEL: @conv_0_next(
// CPU: llvm.call @winograd_filter_
// CPU: llvm.call @microkernel_
// CPU: llvm.call @winograd_output_2d
func.func @three_by_three(%x: tensor<1x32x32x64xf32>) -> tensor<1x32x32x64xf32> {
  %w = "tj.weight"() {key = "w"} : () -> tensor<3x3x64x64xf32>
  %y = "tj.conv"(%x, %w) {dilations = array<i64: 1, 1>, groups = 1 : i64, pad_after = ["1", "1"], pad_before = ["1", "1"], strides = array<i64: 1, 1>} : (tensor<1x32x32x64xf32>, tensor<3x3x64x64xf32>) -> tensor<1x32x32x64xf32>
  return %y : tensor<1x32x32x64xf32>
}
