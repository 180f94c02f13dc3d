// RUN: tenjit opt %s --passes raise-quantized | FileCheck %s

// CHECK-LABEL: @dequantized(
// CHECK: %[[P:.*]] = "tj.matmul"{{.*}} -> tensor<5x2xi32>
// CHECK: "tj.cast"(%[[P]]) {{.*}} -> tensor<5x2xf32>
// CHECK: tj.mul
func.func @dequantized(%x: tensor<5x2xui8>, %s: tensor<f32>) -> tensor<5x2xf32> {
  %w = "tj.constant"() {value = dense<[[1, 2], [3, -4]]> : tensor<2x2xi8>} : () -> tensor<2x2xi8>
  %t = "tj.constant"() {value = dense<0.5> : tensor<f32>} : () -> tensor<f32>
  %0 = "tj.cast"(%x) : (tensor<5x2xui8>) -> tensor<5x2xf32>
  %1 = "tj.mul"(%0, %s) : (tensor<5x2xf32>, tensor<f32>) -> tensor<5x2xf32>
  %2 = "tj.cast"(%w) : (tensor<2x2xi8>) -> tensor<2x2xf32>
  %3 = "tj.mul"(%2, %t) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  %4 = "tj.matmul"(%1, %3) : (tensor<5x2xf32>, tensor<2x2xf32>) -> tensor<5x2xf32>
  return %4 : tensor<5x2xf32>
}

// -----

// Only constant weights have a fast kernel.
// CHECK-LABEL: @variable(
// CHECK: tj.matmul{{.*}} -> tensor<2x2xf32>
func.func @variable(%x: tensor<2x2xui8>, %s: tensor<f32>) -> tensor<2x2xf32> {
  %0 = "tj.cast"(%x) : (tensor<2x2xui8>) -> tensor<2x2xf32>
  %1 = "tj.mul"(%0, %s) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  %2 = "tj.matmul"(%1, %1) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %2 : tensor<2x2xf32>
}
