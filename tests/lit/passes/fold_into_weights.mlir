// RUN: tenjit opt %s --passes fold-into-weights | FileCheck %s

// CHECK-LABEL: @scalar(
// CHECK-NEXT: dense<{{\[\[}}5.000000e-01, 1.000000e+00], [1.500000e+00, 2.000000e+00]]>
// CHECK-NEXT: tj.matmul
// CHECK-NEXT: return
func.func @scalar(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<0.5> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.mul"(%1, %2) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  return %3 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @scalar_before(
// CHECK-NEXT: dense<{{\[\[}}2.000000e+00, 4.000000e+00], [6.000000e+00, 8.000000e+00]]>
// CHECK-NEXT: "tj.matmul"(%arg0
// CHECK-NEXT: return
func.func @scalar_before(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %3 = "tj.matmul"(%1, %2) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %3 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @channels(
// CHECK-NEXT: dense<{{\[\[}}1.000000e+00, 1.000000e+00], [3.000000e+00, 2.000000e+00]]>
// CHECK-NEXT: tj.matmul
// CHECK-NEXT: return
func.func @channels(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<[1.0, 2.0]> : tensor<2xf32>} : () -> tensor<2xf32>
  %3 = "tj.view"(%2) {index = ["i1"]} : (tensor<2xf32>) -> tensor<2x2xf32>
  %4 = "tj.div"(%1, %3) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %4 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @through_bias(
// CHECK: dense<{{\[\[}}5.000000e-01, 1.000000e+00], [1.500000e+00, 2.000000e+00]]>
// CHECK-NEXT: tj.matmul
// CHECK-NEXT: dense<[1.500000e+00, 2.000000e+00]>
// CHECK-NEXT: tj.view
// CHECK-NEXT: tj.add
// CHECK-NEXT: return
func.func @through_bias(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<[1.0, 2.0]> : tensor<2xf32>} : () -> tensor<2xf32>
  %3 = "tj.view"(%2) {index = ["i1"]} : (tensor<2xf32>) -> tensor<2x2xf32>
  %4 = "tj.add"(%1, %3) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %5 = "tj.constant"() {value = dense<0.5> : tensor<f32>} : () -> tensor<f32>
  %6 = "tj.mul"(%4, %5) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  %7 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %8 = "tj.add"(%6, %7) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  return %8 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @batch_norm(
// CHECK: dense<5.000000e-01> : tensor<1x1x2xf32>
// CHECK-NEXT: tj.conv
// CHECK-NEXT: dense<[4.500000e+00, 6.500000e+00]>
// CHECK-NEXT: tj.view
// CHECK-NEXT: tj.add
// CHECK-NEXT: tj.view
// CHECK-NEXT: return
func.func @batch_norm(%arg0: tensor<1x1x4xf32>) -> tensor<1x2x4xf32> {
  %0 = "tj.constant"() {value = dense<[[[1.0]], [[2.0]]]> : tensor<2x1x1xf32>} : () -> tensor<2x1x1xf32>
  %1 = "tj.view"(%0) {index = ["i2", "0", "0"]} : (tensor<2x1x1xf32>) -> tensor<1x1x2xf32>
  %2 = "tj.view"(%arg0) {index = ["0", "0", "i1"]} : (tensor<1x1x4xf32>) -> tensor<1x4x1xf32>
  %3 = "tj.conv"(%2, %1) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x4x1xf32>, tensor<1x1x2xf32>) -> tensor<1x4x2xf32>
  %4 = "tj.constant"() {value = dense<[[1.0], [2.0]]> : tensor<2x1xf32>} : () -> tensor<2x1xf32>
  %5 = "tj.view"(%3) {index = ["0", "i2", "i1"]} : (tensor<1x4x2xf32>) -> tensor<1x2x4xf32>
  %6 = "tj.view"(%4) {index = ["i1", "0"]} : (tensor<2x1xf32>) -> tensor<1x2x4xf32>
  %7 = "tj.sub"(%5, %6) : (tensor<1x2x4xf32>, tensor<1x2x4xf32>) -> tensor<1x2x4xf32>
  %8 = "tj.constant"() {value = dense<[[0.5], [0.25]]> : tensor<2x1xf32>} : () -> tensor<2x1xf32>
  %9 = "tj.view"(%8) {index = ["i1", "0"]} : (tensor<2x1xf32>) -> tensor<1x2x4xf32>
  %10 = "tj.mul"(%7, %9) : (tensor<1x2x4xf32>, tensor<1x2x4xf32>) -> tensor<1x2x4xf32>
  %11 = "tj.constant"() {value = dense<[[5.0], [7.0]]> : tensor<2x1xf32>} : () -> tensor<2x1xf32>
  %12 = "tj.view"(%11) {index = ["i1", "0"]} : (tensor<2x1xf32>) -> tensor<1x2x4xf32>
  %13 = "tj.add"(%10, %12) : (tensor<1x2x4xf32>, tensor<1x2x4xf32>) -> tensor<1x2x4xf32>
  return %13 : tensor<1x2x4xf32>
}

// -----

// CHECK-LABEL: @rows(
// CHECK: tj.matmul
// CHECK: tj.mul
func.func @rows(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<[[0.5], [0.25]]> : tensor<2x1xf32>} : () -> tensor<2x1xf32>
  %3 = "tj.view"(%2) {index = ["i0", "0"]} : (tensor<2x1xf32>) -> tensor<2x2xf32>
  %4 = "tj.mul"(%1, %3) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %4 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @rows_by_transposing(
// CHECK: tj.matmul
// CHECK: tj.mul
func.func @rows_by_transposing(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<[0.5, 0.25]> : tensor<2xf32>} : () -> tensor<2xf32>
  %3 = "tj.view"(%1) {index = ["i1", "i0"]} : (tensor<2x2xf32>) -> tensor<2x2xf32>
  %4 = "tj.view"(%2) {index = ["i1"]} : (tensor<2xf32>) -> tensor<2x2xf32>
  %5 = "tj.mul"(%3, %4) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %5 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @bias_before(
// CHECK: tj.add
// CHECK: tj.matmul
func.func @bias_before(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.add"(%arg0, %0) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %3 = "tj.matmul"(%1, %2) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %3 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @divisor(
// CHECK: tj.matmul
// CHECK: tj.div
func.func @divisor(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.div"(%2, %1) : (tensor<f32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %3 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @second_user(
// CHECK: tj.matmul
// CHECK: tj.mul
func.func @second_user(%arg0: tensor<2x2xf32>) -> (tensor<2x2xf32>, tensor<2x2xf32>) {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<0.5> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.mul"(%1, %2) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  return %1, %3 : tensor<2x2xf32>, tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @shared_weights(
// CHECK: tj.matmul
// CHECK: tj.mul
func.func @shared_weights(%arg0: tensor<2x2xf32>, %arg1: tensor<2x2xf32>) -> (tensor<2x2xf32>, tensor<2x2xf32>) {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<0.5> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.mul"(%1, %2) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  %4 = "tj.matmul"(%arg1, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %3, %4 : tensor<2x2xf32>, tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @weights_are_an_input(
// CHECK: tj.matmul
// CHECK: tj.mul
func.func @weights_are_an_input(%arg0: tensor<2x2xf32>, %arg1: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.matmul"(%arg0, %arg1) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %1 = "tj.constant"() {value = dense<0.5> : tensor<f32>} : () -> tensor<f32>
  %2 = "tj.mul"(%0, %1) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  return %2 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @integers(
// CHECK: tj.matmul
// CHECK: tj.mul
func.func @integers(%arg0: tensor<2x2xi32>) -> tensor<2x2xi32> {
  %0 = "tj.constant"() {value = dense<[[1, 2], [3, 4]]> : tensor<2x2xi32>} : () -> tensor<2x2xi32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xi32>, tensor<2x2xi32>) -> tensor<2x2xi32>
  %2 = "tj.constant"() {value = dense<2> : tensor<i32>} : () -> tensor<i32>
  %3 = "tj.mul"(%1, %2) : (tensor<2x2xi32>, tensor<i32>) -> tensor<2x2xi32>
  return %3 : tensor<2x2xi32>
}

// -----

// CHECK-LABEL: @magnifies(
// CHECK: tj.matmul
// CHECK: tj.mul
func.func @magnifies(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 1.0], [1.0, 1.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.mul"(%1, %2) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  return %3 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @underflow(
// CHECK: tj.matmul
// CHECK: tj.mul
func.func @underflow(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.000000e-30, 1.0], [1.0, 1.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<1.000000e-30> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.mul"(%1, %2) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  return %3 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @bias_overflows(
// CHECK: tj.matmul
// CHECK: tj.add
// CHECK: tj.mul
func.func @bias_overflows(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<1.000000e+30> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.add"(%1, %2) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  %4 = "tj.mul"(%3, %2) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  return %4 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @whole_numbers(
// CHECK: tj.matmul
// CHECK: tj.div
func.func @whole_numbers(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<9.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.div"(%1, %2) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  return %3 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @bias_that_rounds(
// CHECK: tj.matmul
// CHECK: tj.add
// CHECK: tj.sub
func.func @bias_that_rounds(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "tj.constant"() {value = dense<12582912.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.add"(%1, %2) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  %4 = "tj.constant"() {value = dense<12582912.0> : tensor<f32>} : () -> tensor<f32>
  %5 = "tj.sub"(%3, %4) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  return %5 : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @bias_that_averts_overflow(
// CHECK: tj.matmul
// CHECK: tj.sub
// CHECK: tj.mul
func.func @bias_that_averts_overflow(%arg0: tensor<2x2xf16>) -> tensor<2x2xf16> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf16>} : () -> tensor<2x2xf16>
  %1 = "tj.matmul"(%arg0, %0) : (tensor<2x2xf16>, tensor<2x2xf16>) -> tensor<2x2xf16>
  %2 = "tj.constant"() {value = dense<400.0> : tensor<f16>} : () -> tensor<f16>
  %3 = "tj.sub"(%1, %2) : (tensor<2x2xf16>, tensor<f16>) -> tensor<2x2xf16>
  %4 = "tj.constant"() {value = dense<100.0> : tensor<f16>} : () -> tensor<f16>
  %5 = "tj.mul"(%3, %4) : (tensor<2x2xf16>, tensor<f16>) -> tensor<2x2xf16>
  return %5 : tensor<2x2xf16>
}
