// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU

// A batch of short signals has one in each lane, and needs only the radices of its length.
// CPU-LABEL: in0: tensor<64x48xf32>
// CPU: @fft_0(
// CPU: llvm.call @fft_roots_float32(
// CPU: llvm.call @fft_transpose_float32(
// CPU: llvm.call @fft_radix_423_float32(
// CPU-NOT: fft_twiddle
func.func @batch(%x: tensor<64x48xf32>) -> tensor<64x48x2xf32> {
  %y = "tj.fft"(%x, %x) {kind = "fft", axis = 1, length = "48", power = 0.0}
    : (tensor<64x48xf32>, tensor<64x48xf32>) -> tensor<64x48x2xf32>
  return %y : tensor<64x48x2xf32>
}

// -----

// A long signal takes two phases, with the twiddles in the first.
// CPU-LABEL: in0: tensor<65536xf64>
// CPU: @fft_0(
// CPU: llvm.call @fft_radix_42_float64(
// CPU: llvm.call @fft_twiddle_float64(
// CPU: @fft_0_next(
// CPU: llvm.call @fft_radix_42_float64(
// CPU-NOT: llvm.call @fft_twiddle
func.func @long(%x: tensor<65536xf64>) -> tensor<65536x2xf64> {
  %y = "tj.fft"(%x, %x) {kind = "fft", axis = 0, length = "65536", power = 0.0}
    : (tensor<65536xf64>, tensor<65536xf64>) -> tensor<65536x2xf64>
  return %y : tensor<65536x2xf64>
}
