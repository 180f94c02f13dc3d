// RUN: tenjit opt %s --passes raise-gelu | FileCheck %s

// CHECK-LABEL: @by_erf(
// CHECK-NEXT: "tj.gelu"(%arg0) {approximate = false}
// CHECK-NEXT: return
func.func @by_erf(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<1.41421354> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.erf"(%1) : (tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.add"(%2, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %5 = "tj.mul"(%arg0, %4) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %6 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %7 = "tj.mul"(%5, %6) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %7 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @by_tanh(
// CHECK-NEXT: "tj.gelu"(%arg0) {approximate = true}
// CHECK-NEXT: return
func.func @by_tanh(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%0, %arg0) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  %2 = "tj.mul"(%arg0, %arg0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.mul"(%2, %arg0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %4 = "tj.constant"() {value = dense<4.471500e-02> : tensor<f32>} : () -> tensor<f32>
  %5 = "tj.mul"(%4, %3) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  %6 = "tj.add"(%arg0, %5) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %7 = "tj.constant"() {value = dense<0.797884583> : tensor<f32>} : () -> tensor<f32>
  %8 = "tj.mul"(%7, %6) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  %9 = "tj.tanh"(%8) : (tensor<4xf32>) -> tensor<4xf32>
  %10 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %11 = "tj.add"(%10, %9) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  %12 = "tj.mul"(%1, %11) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %12 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @half_inside(
// CHECK-NEXT: tj.gelu
// CHECK-NEXT: return
func.func @half_inside(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<0.707106769> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.erf"(%1) : (tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.mul"(%2, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %5 = "tj.add"(%4, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %6 = "tj.mul"(%5, %arg0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %6 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @rough_root(
// CHECK-NOT: tj.gelu
func.func @rough_root(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<1.414> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.erf"(%1) : (tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.add"(%2, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %5 = "tj.mul"(%arg0, %4) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %6 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %7 = "tj.mul"(%5, %6) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %7 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @float32_root_in_float64(
// CHECK-NOT: tj.gelu
func.func @float32_root_in_float64(%arg0: tensor<4xf64>) -> tensor<4xf64> {
  %0 = "tj.constant"() {value = dense<1.4142135> : tensor<f64>} : () -> tensor<f64>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf64>, tensor<f64>) -> tensor<4xf64>
  %2 = "tj.erf"(%1) : (tensor<4xf64>) -> tensor<4xf64>
  %3 = "tj.constant"() {value = dense<1.0> : tensor<f64>} : () -> tensor<f64>
  %4 = "tj.add"(%2, %3) : (tensor<4xf64>, tensor<f64>) -> tensor<4xf64>
  %5 = "tj.mul"(%arg0, %4) : (tensor<4xf64>, tensor<4xf64>) -> tensor<4xf64>
  %6 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f64>} : () -> tensor<f64>
  %7 = "tj.mul"(%5, %6) : (tensor<4xf64>, tensor<f64>) -> tensor<4xf64>
  return %7 : tensor<4xf64>
}

// -----

// CHECK-LABEL: @other_factor(
// CHECK-NOT: tj.gelu
func.func @other_factor(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<1.41421354> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.erf"(%1) : (tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.add"(%2, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %5 = "tj.mul"(%arg0, %4) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %6 = "tj.constant"() {value = dense<2.500000e-01> : tensor<f32>} : () -> tensor<f32>
  %7 = "tj.mul"(%5, %6) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %7 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @other_offset(
// CHECK-NOT: tj.gelu
func.func @other_offset(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<1.41421354> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.erf"(%1) : (tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.add"(%2, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %5 = "tj.mul"(%arg0, %4) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %6 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %7 = "tj.mul"(%5, %6) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %7 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @other_cubic(
// CHECK-NOT: tj.gelu
func.func @other_cubic(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%0, %arg0) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  %2 = "tj.mul"(%arg0, %arg0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.mul"(%2, %arg0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %4 = "tj.constant"() {value = dense<4.000000e-02> : tensor<f32>} : () -> tensor<f32>
  %5 = "tj.mul"(%4, %3) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  %6 = "tj.add"(%arg0, %5) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %7 = "tj.constant"() {value = dense<0.797884583> : tensor<f32>} : () -> tensor<f32>
  %8 = "tj.mul"(%7, %6) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  %9 = "tj.tanh"(%8) : (tensor<4xf32>) -> tensor<4xf32>
  %10 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %11 = "tj.add"(%10, %9) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  %12 = "tj.mul"(%1, %11) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %12 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @gate_of_another(
// CHECK-NOT: tj.gelu
func.func @gate_of_another(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.constant"() {value = dense<1.41421354> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.erf"(%1) : (tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.add"(%2, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %5 = "tj.mul"(%arg1, %4) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %6 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %7 = "tj.mul"(%5, %6) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %7 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @second_user(
// CHECK-NOT: tj.gelu
func.func @second_user(%arg0: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "tj.constant"() {value = dense<1.41421354> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.div"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.erf"(%1) : (tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.add"(%2, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %5 = "tj.mul"(%arg0, %4) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %6 = "tj.constant"() {value = dense<5.000000e-01> : tensor<f32>} : () -> tensor<f32>
  %7 = "tj.mul"(%5, %6) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %2, %7 : tensor<4xf32>, tensor<4xf32>
}
