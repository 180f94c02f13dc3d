// RUN: tenjit opt %s --passes narrow-keys | FileCheck %s

// An input is read as it is.
// CHECK-LABEL: @stored(
// CHECK-NOT: tj.cast
// CHECK: "tj.attention"(%arg0, %arg1, %arg1
func.func @stored(%arg0: tensor<2x40x8xf32>, %arg1: tensor<2x40x8xf16>) -> (tensor<2x40x8xf32>) {
  %0 = "tj.cast"(%arg1) : (tensor<2x40x8xf16>) -> tensor<2x40x8xf32>
  %1 = "tj.constant"() {value = dense<1> : tensor<ui8>} : () -> tensor<i1>
  %2 = "tj.constant"() {value = dense<-0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.attention"(%arg0, %0, %0, %1, %2) {fill = 0.000000e+00 : f64, scale = 1.000000e+00 : f64, zero_nans = false} : (tensor<2x40x8xf32>, tensor<2x40x8xf32>, tensor<2x40x8xf32>, tensor<i1>, tensor<f32>) -> tensor<2x40x8xf32>
  return %3 : tensor<2x40x8xf32>
}

// -----

// This cast fuses with the negation.
// CHECK-LABEL: @computed(
// CHECK: %[[K:.*]] = "tj.cast"
// CHECK: "tj.attention"(%arg0, %[[K]], %[[K]]
func.func @computed(%arg0: tensor<2x40x8xf32>, %arg1: tensor<2x40x8xf16>) -> (tensor<2x40x8xf32>) {
  %0 = "tj.neg"(%arg1) : (tensor<2x40x8xf16>) -> tensor<2x40x8xf16>
  %1 = "tj.cast"(%0) : (tensor<2x40x8xf16>) -> tensor<2x40x8xf32>
  %2 = "tj.constant"() {value = dense<1> : tensor<ui8>} : () -> tensor<i1>
  %3 = "tj.constant"() {value = dense<-0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.attention"(%arg0, %1, %1, %2, %3) {fill = 0.000000e+00 : f64, scale = 1.000000e+00 : f64, zero_nans = false} : (tensor<2x40x8xf32>, tensor<2x40x8xf32>, tensor<2x40x8xf32>, tensor<i1>, tensor<f32>) -> tensor<2x40x8xf32>
  return %4 : tensor<2x40x8xf32>
}
