// RUN: tenjit opt %s --passes pack-quantized --target x86-64 | FileCheck %s
// RUN: tenjit opt %s --passes 'pack-quantized{panel-width=4}' --device cuda | FileCheck %s
// RUN: tenjit opt %s --passes pack-quantized --device cuda | FileCheck %s --check-prefix GPU

// The rows are rounded to bytes, and the matrix is padded to one panel.
// CHECK-LABEL: @product(
// CHECK: tensor<1x4x4xui32>
// CHECK: tj.round
// CHECK: "tj.quantized_matmul"({{.*}}) {bits = 4 : i64, columns = 2 : i64, zero = 8 : i64}
// CHECK-NOT: tj.dequantize
// GPU-LABEL: @product(
// GPU: tensor<1x4x8xui32>
// GPU: tj.quantized_matmul
func.func @product(%arg0: tensor<3x32xf32>) -> (tensor<3x2xf32>) {
  %0 = "tj.constant"() {value = dense<[[1734834296, 1162171990, 589509684, 16847378], [875836468, 589505315, 303174162, 16843009]]> : tensor<2x4xui32>} : () -> tensor<2x4xui32>
  %1 = "tj.constant"() {value = dense<[[-3.875000e+00], [-7.875000e+00]]> : tensor<2x1xf16>} : () -> tensor<2x1xf16>
  %2 = "tj.constant"() {value = dense<1> : tensor<i64>} : () -> tensor<i64>
  %3 = "tj.constant"() {value = dense<0> : tensor<i64>} : () -> tensor<i64>
  %4 = "tj.constant"() {value = dense<1> : tensor<i64>} : () -> tensor<i64>
  %5 = "tj.dequantize"(%0, %1, %2, %3, %4) {bits = 4 : i64, zero = 8 : i64} : (tensor<2x4xui32>, tensor<2x1xf16>, tensor<i64>, tensor<i64>, tensor<i64>) -> tensor<2x32xf32>
  %6 = "tj.view"(%5) {index = ["i1", "i0"]} : (tensor<2x32xf32>) -> tensor<32x2xf32>
  %7 = "tj.matmul"(%arg0, %6) : (tensor<3x32xf32>, tensor<32x2xf32>) -> tensor<3x2xf32>
  return %7 : tensor<3x2xf32>
}

// -----

// Only the rows that are asked for are dequantized.
// CHECK-LABEL: @gather(
// CHECK: "tj.gather"({{.*}} -> tensor<1x4xui32>
// CHECK: tj.shift_right
// CHECK-NOT: tj.dequantize
func.func @gather(%arg0: tensor<1xi64>) -> (tensor<1x32xf32>) {
  %0 = "tj.constant"() {value = dense<[[1734834296, 1162171990, 589509684, 16847378], [875836468, 589505315, 303174162, 16843009]]> : tensor<2x4xui32>} : () -> tensor<2x4xui32>
  %1 = "tj.constant"() {value = dense<[[-3.875000e+00], [-7.875000e+00]]> : tensor<2x1xf16>} : () -> tensor<2x1xf16>
  %2 = "tj.constant"() {value = dense<1> : tensor<i64>} : () -> tensor<i64>
  %3 = "tj.constant"() {value = dense<0> : tensor<i64>} : () -> tensor<i64>
  %4 = "tj.constant"() {value = dense<1> : tensor<i64>} : () -> tensor<i64>
  %5 = "tj.dequantize"(%0, %1, %2, %3, %4) {bits = 4 : i64, zero = 8 : i64} : (tensor<2x4xui32>, tensor<2x1xf16>, tensor<i64>, tensor<i64>, tensor<i64>) -> tensor<2x32xf32>
  %6 = "tj.check_index"(%arg0) {extent = "2"} : (tensor<1xi64>) -> tensor<1xi64>
  %7 = "tj.gather"(%5, %6) {axis = 0 : i64} : (tensor<2x32xf32>, tensor<1xi64>) -> tensor<1x32xf32>
  return %7 : tensor<1x32xf32>
}

// -----

// A sum across the blocks cannot use them.
// CHECK-LABEL: @across(
// CHECK-NOT: tj.quantized_matmul
// CHECK: tj.shift_right
// CHECK: tj.matmul
func.func @across(%arg0: tensor<3x2xf32>) -> (tensor<3x32xf32>) {
  %0 = "tj.constant"() {value = dense<[[1734834296, 1162171990, 589509684, 16847378], [875836468, 589505315, 303174162, 16843009]]> : tensor<2x4xui32>} : () -> tensor<2x4xui32>
  %1 = "tj.constant"() {value = dense<[[-3.875000e+00], [-7.875000e+00]]> : tensor<2x1xf16>} : () -> tensor<2x1xf16>
  %2 = "tj.constant"() {value = dense<1> : tensor<i64>} : () -> tensor<i64>
  %3 = "tj.constant"() {value = dense<0> : tensor<i64>} : () -> tensor<i64>
  %4 = "tj.constant"() {value = dense<1> : tensor<i64>} : () -> tensor<i64>
  %5 = "tj.dequantize"(%0, %1, %2, %3, %4) {bits = 4 : i64, zero = 8 : i64} : (tensor<2x4xui32>, tensor<2x1xf16>, tensor<i64>, tensor<i64>, tensor<i64>) -> tensor<2x32xf32>
  %6 = "tj.matmul"(%arg0, %5) : (tensor<3x2xf32>, tensor<2x32xf32>) -> tensor<3x32xf32>
  return %6 : tensor<3x32xf32>
}

// -----

// Matrices that are gathered from a stack are read where they lie.
// CHECK-LABEL: @stack(
// CHECK-NOT: tj.gather
// CHECK: "tj.indexed_quantized_matmul"({{.*}}) {bits = 4 : i64, columns = 1 : i64, count = 2 : i64, zero = 8 : i64}
func.func @stack(%x: tensor<3x1x32xf32>, %picks: tensor<3xi64>) -> tensor<3x1x1xf32> {
  %0 = "tj.constant"() {value = dense<[[[1, 2, 3, 4]], [[5, 6, 7, 8]]]> : tensor<2x1x4xui32>} : () -> tensor<2x1x4xui32>
  %1 = "tj.constant"() {value = dense<[[[2.0]], [[3.0]]]> : tensor<2x1x1xf16>} : () -> tensor<2x1x1xf16>
  %2 = "tj.constant"() {value = dense<1> : tensor<i64>} : () -> tensor<i64>
  %3 = "tj.constant"() {value = dense<0> : tensor<i64>} : () -> tensor<i64>
  %4 = "tj.dequantize"(%0, %1, %2, %3, %2) {bits = 4 : i64, zero = 8 : i64} : (tensor<2x1x4xui32>, tensor<2x1x1xf16>, tensor<i64>, tensor<i64>, tensor<i64>) -> tensor<2x1x32xf32>
  %5 = "tj.check_index"(%picks) {extent = "2"} : (tensor<3xi64>) -> tensor<3xi64>
  %6 = "tj.gather"(%4, %5) {axis = 0 : i64} : (tensor<2x1x32xf32>, tensor<3xi64>) -> tensor<3x1x32xf32>
  %7 = "tj.view"(%6) {index = ["i0", "0", "i1"]} : (tensor<3x1x32xf32>) -> tensor<3x32x1xf32>
  %8 = "tj.matmul"(%x, %7) : (tensor<3x1x32xf32>, tensor<3x32x1xf32>) -> tensor<3x1x1xf32>
  return %8 : tensor<3x1x1xf32>
}
