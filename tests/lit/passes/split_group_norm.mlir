// RUN: tenjit opt %s --passes split-group-norm | FileCheck %s

// What scales the groups follows them to the image's shape.
// CHECK-LABEL: @groups(
// CHECK-NOT: tj.layer_norm
// CHECK: "tj.reduce"({{.*}} : (tensor<1x4x3xf32>) -> tensor<1x4xf32>
// CHECK: "tj.exp"({{.*}}) : (tensor<1x4x3xf32>)
func.func @groups(%arg0: tensor<1x4x3xf32>, %arg1: tensor<4x4x1xf32>) -> (tensor<1x2x6xf32>) {
  %0 = "tj.view"(%arg1) {index = ["i2", "i1", "0"]} : (tensor<4x4x1xf32>) -> tensor<1x4x4xf32>
  %1 = "tj.view"(%arg0) {index = ["0", "i2", "i1"]} : (tensor<1x4x3xf32>) -> tensor<1x3x4xf32>
  %2 = "tj.conv"(%1, %0) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x3x4xf32>, tensor<1x4x4xf32>) -> tensor<1x3x4xf32>
  %3 = "tj.view"(%2) {index = ["0", "i2%3", "i1*2 + i2//3"]} : (tensor<1x3x4xf32>) -> tensor<1x2x6xf32>
  %4 = "tj.layer_norm"(%3) {axes = array<i64: 2>, epsilon = 1.000000e-05 : f64} : (tensor<1x2x6xf32>) -> tensor<1x2x6xf32>
  %5 = "tj.exp"(%4) : (tensor<1x2x6xf32>) -> tensor<1x2x6xf32>
  return %5 : tensor<1x2x6xf32>
}

// -----

// These rows cut channels in two.
// CHECK-LABEL: @across_channels(
// CHECK: tj.layer_norm
func.func @across_channels(%arg0: tensor<1x4x3xf32>, %arg1: tensor<4x4x1xf32>) -> (tensor<1x3x4xf32>) {
  %0 = "tj.view"(%arg1) {index = ["i2", "i1", "0"]} : (tensor<4x4x1xf32>) -> tensor<1x4x4xf32>
  %1 = "tj.view"(%arg0) {index = ["0", "i2", "i1"]} : (tensor<1x4x3xf32>) -> tensor<1x3x4xf32>
  %2 = "tj.conv"(%1, %0) {dilations = array<i64: 1>, groups = 1 : i64, pad_after = ["0"], pad_before = ["0"], strides = array<i64: 1>} : (tensor<1x3x4xf32>, tensor<1x4x4xf32>) -> tensor<1x3x4xf32>
  %3 = "tj.view"(%2) {index = ["0", "(i1*4 + i2)%3", "(i1*4 + i2)//3"]} : (tensor<1x3x4xf32>) -> tensor<1x3x4xf32>
  %4 = "tj.layer_norm"(%3) {axes = array<i64: 2>, epsilon = 1.000000e-05 : f64} : (tensor<1x3x4xf32>) -> tensor<1x3x4xf32>
  return %4 : tensor<1x3x4xf32>
}

// -----

// Without one, nothing wants another layout.
// CHECK-LABEL: @no_convolution(
// CHECK: tj.layer_norm
func.func @no_convolution(%arg0: tensor<1x4x3xf32>) -> (tensor<1x2x6xf32>) {
  %0 = "tj.view"(%arg0) {index = ["0", "i1*2 + i2//3", "i2%3"]} : (tensor<1x4x3xf32>) -> tensor<1x2x6xf32>
  %1 = "tj.layer_norm"(%0) {axes = array<i64: 2>, epsilon = 1.000000e-05 : f64} : (tensor<1x2x6xf32>) -> tensor<1x2x6xf32>
  return %1 : tensor<1x2x6xf32>
}
