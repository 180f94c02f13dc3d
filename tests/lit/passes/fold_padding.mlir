// RUN: tenjit opt %s --passes fold-padding | FileCheck %s

// CHECK-LABEL: @zeros(
// CHECK-NOT: tj.concat
// CHECK: "tj.conv"(%arg0, %arg1) {{.*}}pad_after = ["2"], pad_before = ["1"]
func.func @zeros(%arg0: tensor<1x5x2xf32>, %arg1: tensor<3x2x2xf32>) -> tensor<1x6x2xf32> {
  %0 = "tj.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %2 = "tj.view"(%0) {index = []} : (tensor<f32>) -> tensor<1x1x2xf32>
  %3 = "tj.view"(%1) {index = []} : (tensor<f32>) -> tensor<1x2x2xf32>
  %4 = "tj.concat"(%arg0, %3) {axis = 1 : i64} : (tensor<1x5x2xf32>, tensor<1x2x2xf32>) -> tensor<1x7x2xf32>
  %5 = "tj.concat"(%2, %4) {axis = 1 : i64} : (tensor<1x1x2xf32>, tensor<1x7x2xf32>) -> tensor<1x8x2xf32>
  %6 = "tj.conv"(%5, %arg1) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x8x2xf32>, tensor<3x2x2xf32>) -> tensor<1x6x2xf32>
  return %6 : tensor<1x6x2xf32>
}

// -----

// CHECK-LABEL: @another_value(
// CHECK: tj.concat
// CHECK: pad_after = ["0"], pad_before = ["0"]
func.func @another_value(%arg0: tensor<1x5x2xf32>, %arg1: tensor<3x2x2xf32>) -> tensor<1x4x2xf32> {
  %0 = "tj.constant"() {value = dense<1.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.view"(%0) {index = []} : (tensor<f32>) -> tensor<1x1x2xf32>
  %2 = "tj.concat"(%1, %arg0) {axis = 1 : i64} : (tensor<1x1x2xf32>, tensor<1x5x2xf32>) -> tensor<1x6x2xf32>
  %3 = "tj.conv"(%2, %arg1) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x6x2xf32>, tensor<3x2x2xf32>) -> tensor<1x4x2xf32>
  return %3 : tensor<1x4x2xf32>
}

// -----

// CHECK-LABEL: @channels(
// CHECK: tj.concat
// CHECK: pad_after = ["0"], pad_before = ["0"]
func.func @channels(%arg0: tensor<1x5x2xf32>, %arg1: tensor<3x3x2xf32>) -> tensor<1x3x2xf32> {
  %0 = "tj.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.view"(%0) {index = []} : (tensor<f32>) -> tensor<1x5x1xf32>
  %2 = "tj.concat"(%1, %arg0) {axis = 2 : i64} : (tensor<1x5x1xf32>, tensor<1x5x2xf32>) -> tensor<1x5x3xf32>
  %3 = "tj.conv"(%2, %arg1) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x5x3xf32>, tensor<3x3x2xf32>) -> tensor<1x3x2xf32>
  return %3 : tensor<1x3x2xf32>
}
