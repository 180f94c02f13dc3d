// RUN: tenjit opt %s --passes form-scale-bias | FileCheck %s

// CHECK-LABEL: @scale_then_bias(
// CHECK-NEXT: "tj.scale_bias"(%arg0) {bias = 2.000000e+00 : f64, scale = 3.000000e+00 : f64}
// CHECK-NEXT: return
func.func @scale_then_bias(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.add"(%1, %2) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @other_order(
// CHECK-NEXT: "tj.scale_bias"(%arg0) {bias = 2.000000e+00 : f64, scale = 3.000000e+00 : f64}
// CHECK-NEXT: return
func.func @other_order(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%0, %arg0) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  %2 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.add"(%2, %1) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @subtracted(
// CHECK-NEXT: "tj.scale_bias"(%arg0) {bias = 2.000000e+00 : f64, scale = -3.000000e+00 : f64}
// CHECK-NEXT: return
func.func @subtracted(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.sub"(%2, %1) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @negation(
// CHECK-NEXT: "tj.scale_bias"(%arg0) {bias = -0.000000e+00 : f64, scale = -1.000000e+00 : f64}
// CHECK-NEXT: return
func.func @negation(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.neg"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @view_between(
// CHECK-NEXT: tj.view
// CHECK-NEXT: "tj.scale_bias"(%0) {bias = 2.500000e-01 : f64, scale = -3.000000e+00 : f64}
// CHECK-NEXT: return
func.func @view_between(%arg0: tensor<2x4xf32>) -> tensor<8xf32> {
  %0 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<2x4xf32>, tensor<f32>) -> tensor<2x4xf32>
  %2 = "tj.constant"() {value = dense<2.500000e-01> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.view"(%1) {index = ["i0%2", "i0//2"]} : (tensor<2x4xf32>) -> tensor<8xf32>
  %4 = "tj.sub"(%2, %3) : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  return %4 : tensor<8xf32>
}

// -----

// CHECK-LABEL: @scales_compose(
// CHECK-NEXT: "tj.scale_bias"(%arg0) {bias = -0.000000e+00 : f64, scale = 1.500000e+01 : f64}
// CHECK-NEXT: return
func.func @scales_compose(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.constant"() {value = dense<5.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.mul"(%1, %2) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @scales_cancel(
// CHECK-NEXT: return %arg0
func.func @scales_cancel(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<4.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.constant"() {value = dense<2.500000e-01> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.mul"(%1, %2) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @zero_scale_still_reads(
// CHECK-NEXT: "tj.scale_bias"(%arg0) {bias = 1.000000e+00 : f64, scale = 0.000000e+00 : f64}
func.func @zero_scale_still_reads(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.add"(%1, %2) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @bias_then_scale(
// CHECK-NEXT: "tj.scale_bias"(%arg0) {bias = -3.000000e+04 : f64, scale = 1.000000e+00 : f64}
// CHECK-NEXT: "tj.scale_bias"(%0) {bias = -0.000000e+00 : f64, scale = 7.500000e-01 : f64}
func.func @bias_then_scale(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<3.000000e+04> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.sub"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.constant"() {value = dense<7.500000e-01> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.mul"(%1, %2) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @two_biases(
// CHECK-NEXT: tj.scale_bias
// CHECK-NEXT: tj.scale_bias
func.func @two_biases(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<1.000000e+08> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.add"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.sub"(%1, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @overflow(
// CHECK-NEXT: tj.scale_bias
// CHECK-NEXT: tj.scale_bias
func.func @overflow(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<1.000000e+30> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.mul"(%1, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @underflow(
// CHECK-NEXT: tj.scale_bias
// CHECK-NEXT: tj.scale_bias
func.func @underflow(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<1.000000e-30> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.mul"(%1, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @overflow_of_halves(
// CHECK-NEXT: tj.scale_bias
// CHECK-NEXT: tj.scale_bias
func.func @overflow_of_halves(%arg0: tensor<4xf16>) -> tensor<4xf16> {
  %0 = "tj.constant"() {value = dense<3.000000e+02> : tensor<f16>} : () -> tensor<f16>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf16>, tensor<f16>) -> tensor<4xf16>
  %2 = "tj.mul"(%1, %0) : (tensor<4xf16>, tensor<f16>) -> tensor<4xf16>
  return %2 : tensor<4xf16>
}

// -----

// CHECK-LABEL: @second_user(
// CHECK-NEXT: "tj.scale_bias"(%arg0) {bias = -0.000000e+00 : f64, scale = 3.000000e+00 : f64}
// CHECK-NEXT: "tj.scale_bias"(%0) {bias = 2.000000e+00 : f64, scale = 1.000000e+00 : f64}
func.func @second_user(%arg0: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.add"(%1, %2) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1, %3 : tensor<4xf32>, tensor<4xf32>
}

// -----

// CHECK-LABEL: @integers(
// CHECK-NOT: tj.scale_bias
func.func @integers(%arg0: tensor<4xi32>) -> tensor<4xi32> {
  %0 = "tj.constant"() {value = dense<3> : tensor<i32>} : () -> tensor<i32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
  %2 = "tj.constant"() {value = dense<2> : tensor<i32>} : () -> tensor<i32>
  %3 = "tj.add"(%1, %2) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
  return %3 : tensor<4xi32>
}

// -----

// CHECK-LABEL: @vector_scale(
// CHECK-NOT: tj.scale_bias
func.func @vector_scale(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>} : () -> tensor<4xf32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @division(
// CHECK-NOT: tj.scale_bias
func.func @division(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<3.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}
